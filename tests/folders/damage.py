"""Ways to change a `model_files.Folder`. Each is, or returns, a function of the folder."""

import numpy

from folders.writer import (
    BOS,
    CONFIG,
    EMBEDDING,
    HEAD,
    ROWS,
    STOP,
    WIDTH,
    random,
)

TOKENIZER, NAMED, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"


def steps(*damages):
    return lambda m: [damage(m) for damage in damages]


def setting(file, **values):
    return lambda m: m.set(file, **values)


def added(id, **values):
    return lambda m: m.edit(TOKENIZER, lambda t: t["added_tokens"][id - BOS].update(values))


def processor(change):
    return lambda m: m.edit(TOKENIZER, lambda t: change(t["post_processor"]["processors"][1]))


def rows(name, ids, values):
    return lambda m: m.set_rows(name, ids, values)


def store(name, value):
    return lambda m: m.store({name: value})


def template(old, new):
    return lambda m: m.template(old, new)


def append_eos(step):
    step["single"].append({"SpecialToken": {"id": "<|stop|>", "type_id": 0}})
    step["special_tokens"]["<|stop|>"] = {"id": "<|stop|>", "ids": [STOP], "tokens": ["<|stop|>"]}


def vision(m):
    """As Llama 3.2 Vision: the image token is the first of eight ids that have no row in the head."""
    text = CONFIG | {"cross_attention_layers": [1], "model_type": "mllama_text_model"}
    m.remove("config.json")
    m.set(
        "config.json", model_type="mllama", architectures=["MllamaForConditionalGeneration"], text_config=text
    )
    m.store({EMBEDDING: random(ROWS + 8, WIDTH)})


def pad_head(value):
    return lambda m: m.store({HEAD: numpy.pad(m.tensors[HEAD], [(0, 8), (0, 0)], constant_values=value)})


def older_pair(m):
    model = m.json(TOKENIZER)["model"]
    m.set("vocab.json", **model["vocab"])
    m.write("merges.txt", "\n".join(["#version: 0.2", *model["merges"], ""]))


def saved_as(name, encoding):
    return lambda m: m.write(name, (m.path / name).read_text().encode(encoding))


def renamed(prefix):
    return lambda m: m.save({prefix + name: tensor for name, tensor in m.tensors.items()})


tied = steps(setting("config.json", tie_word_embeddings=True), store(HEAD, None))
bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
DOWN = "model.layers.1.mlp.down_proj.weight"
