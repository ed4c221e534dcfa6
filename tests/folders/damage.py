"""Changes to a `writer.Folder`. Each one is, or returns, a function that takes the folder."""

import numpy

from folders.writer import (
    BOS,
    CONFIG,
    EMBEDDING,
    HEAD,
    HIDDEN_SIZE,
    ROWS,
    STOP,
    random,
)

TOKENIZER_JSON, TOKENIZER_CONFIG, GENERATION_CONFIG = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
)


def apply_all(*damages):
    return lambda model: [damage(model) for damage in damages]


def set_values(file, **values):
    return lambda model: model.set(file, **values)


def edit_added_token(id, **values):
    return lambda model: model.edit(
        TOKENIZER_JSON, lambda content: content["added_tokens"][id - BOS].update(values)
    )


def edit_post_processor(change):
    return lambda model: model.edit(
        TOKENIZER_JSON, lambda content: change(content["post_processor"]["processors"][1])
    )


def overwrite_rows(name, ids, values):
    return lambda model: model.set_rows(name, ids, values)


def replace_tensor(name, value):
    return lambda model: model.store({name: value})


def edit_template(old, new):
    return lambda model: model.template(old, new)


def append_eos(step):
    step["single"].append({"SpecialToken": {"id": "<|stop|>", "type_id": 0}})
    step["special_tokens"]["<|stop|>"] = {"id": "<|stop|>", "ids": [STOP], "tokens": ["<|stop|>"]}


def convert_to_mllama(model):
    """As in Llama 3.2 Vision, the embedding gets eight rows that the LM head does not have."""
    text = CONFIG | {"cross_attention_layers": [1], "model_type": "mllama_text_model"}
    model.remove("config.json")
    model.set(
        "config.json", model_type="mllama", architectures=["MllamaForConditionalGeneration"], text_config=text
    )
    model.store({EMBEDDING: random(ROWS + 8, HIDDEN_SIZE)})


def pad_head(value):
    return lambda model: model.store(
        {HEAD: numpy.pad(model.tensors[HEAD], [(0, 8), (0, 0)], constant_values=value)}
    )


def add_vocab_and_merges_files(model):
    bpe = model.json(TOKENIZER_JSON)["model"]
    model.set("vocab.json", **bpe["vocab"])
    model.write("merges.txt", "\n".join(["#version: 0.2", *bpe["merges"], ""]))


def reencode_file(name, encoding):
    return lambda model: model.write(name, (model.path / name).read_text().encode(encoding))


def prefix_tensor_names(prefix):
    return lambda model: model.save({prefix + name: tensor for name, tensor in model.tensors.items()})


tie_embeddings = apply_all(set_values("config.json", tie_word_embeddings=True), replace_tensor(HEAD, None))
BYTE_LEVEL_PRE_TOKENIZER = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}
TRUNCATION = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"
