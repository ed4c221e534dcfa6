"""What training, merging and converting do to a model's files.

Each entry is: the property that reports it, the status, words of the summary, and the damage.
"""

import numpy
from model_files import (
    BOS,
    CONFIG,
    EMBEDDING,
    EOS,
    HEAD,
    IMAGE,
    LAST,
    ORDINARY,
    PAD,
    RESERVED,
    ROWS,
    STOP,
    TEMPLATE,
    TURN,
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


def renamed(prefix):
    return lambda m: m.save({prefix + name: tensor for name, tensor in m.tensors.items()})


tied = steps(setting("config.json", tie_word_embeddings=True), store(HEAD, None))
bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
DOWN = "model.layers.1.mlp.down_proj.weight"

FOLDER_FAULTS = {
    "token renamed in one file": (
        "special.ids",
        "fail",
        "<|tool|> is 3006",
        lambda m: m.edit(
            NAMED, lambda c: c["added_tokens_decoder"][str(RESERVED)].update(content="<|tool|>")
        ),
    ),
    "stale added_tokens.json": (
        "special.ids",
        "fail",
        "gives it 3003",
        setting("added_tokens.json", **{"<|stop|>": LAST}),
    ),
    "post-processor with another id": (
        "special.ids",
        "fail",
        "post_processor",
        processor(lambda p: p["special_tokens"]["<|bos|>"].update(ids=[1])),
    ),
    "EOS that is no token": ("special.ids", "fail", "is </s>, which", setting(NAMED, eos_token="</s>")),
    "stale token map": (
        "special.ids",
        "fail",
        "special_tokens_map.json",
        setting("special_tokens_map.json", bos_token="<|turn|>"),
    ),
    "another model's BOS id": (
        "special.ids",
        "fail",
        "Set it to 3000",
        setting("config.json", bos_token_id=1),
    ),
    "another model's EOS id": (
        "special.ids",
        "fail",
        "Set it to 3003",
        setting("config.json", eos_token_id=2),
    ),
    "image id past the tokenizer": (
        "special.ids",
        "fail",
        "no token",
        setting("config.json", image_token_index=ROWS),
    ),
    "marker that is no token": ("special.stable", "warn", "<|role|>", template("<|turn|>", "<|role|>")),
    "another model's template": ("special.stable", "fail", "<|im_end|>", template("<|stop|>", "<|im_end|>")),
    "stop token not special": ("special.stable", "warn", "special in only one", added(STOP, special=False)),
    "token only as a word": ("special.stable", "fail", "single_word", added(STOP, single_word=True)),
    "add_eos_token left on": ("special.bos", "fail", "add_eos_token", setting(NAMED, add_eos_token=True)),
    "EOS in the post-processor": ("special.bos", "fail", "appends <|stop|>", processor(append_eos)),
    "BOS twice in the post-processor": (
        "special.bos",
        "fail",
        "2 times",
        processor(lambda p: p["single"].insert(0, p["single"][0])),
    ),
    "BOS declared and not added": (
        "special.bos",
        "fail",
        "does not add",
        steps(setting(NAMED, add_bos_token=True), setting(TOKENIZER, post_processor=None)),
    ),
    "BOS twice in the template": (
        "special.bos",
        "fail",
        "twice",
        template("{{ bos_token }}", "{{ bos_token }}<|bos|>"),
    ),
    "no BOS in the template": ("special.bos", "warn", "without a BOS", template("{{ bos_token }}", "")),
    "turn end does not stop": (
        "special.stop",
        "fail",
        "Add 3003 to eos_token_id in generation_config.json",
        setting(GENERATION, eos_token_id=EOS),
    ),
    "nothing stops": ("special.stop", "fail", "stops on nothing", setting(GENERATION, eos_token_id=...)),
    "template ends no turn": ("special.stop", "fail", "holds no token", template("<|stop|>", "\n")),
    "stop on text": ("special.stop", "fail", 'the text "#"', setting(GENERATION, eos_token_id=[2, STOP])),
    "stop id as a string": ("special.stop", "fail", '"3003"', setting(GENERATION, eos_token_id=str(STOP))),
    "base model's EOS does not stop": (
        "special.stop",
        "fail",
        "Put 3003",
        steps(setting(NAMED, chat_template=...), setting(GENERATION, eos_token_id=EOS)),
    ),
    "pad is text": ("pad.no_collision", "fail", "Use <|pad|> (3004)", setting(NAMED, pad_token="!")),
    "pad id 0": ("pad.no_collision", "fail", 'the text "!" (0)', setting("config.json", pad_token_id=0)),
    "pad is no token": ("pad.no_collision", "fail", "has no row", setting(NAMED, pad_token="[PAD]")),
    "pad added without a resize": (
        "pad.no_collision",
        "fail",
        "only for ids up to 3007",
        steps(lambda m: m.add_token("[PAD]"), setting(NAMED, pad_token="[PAD]")),
    ),
    "pad is EOS": ("pad.no_collision", "warn", "never learns to stop", setting(NAMED, pad_token="<|stop|>")),
    "pad is in prompts": ("pad.no_collision", "warn", "Prompts hold", setting(GENERATION, pad_token_id=TURN)),
    "template raises": (
        "chat.prefix",
        "fail",
        "TemplateError: no",
        template("{{ bos_token }}", "{{ raise_exception('no') }}"),
    ),
    "template does not parse": ("chat.prefix", "fail", "TemplateSyntaxError", template("{% endfor %}", "")),
    "template leaves the sandbox": (
        "chat.prefix",
        "fail",
        "SecurityError",
        template("{{ bos_token }}", "{{ messages.append(1) }}"),
    ),
    "template for other keys": ("chat.prefix", "fail", "out of the prompt", template("m.content", "m.value")),
    "no generation prompt": (
        "chat.prefix",
        "warn",
        "add_generation_prompt",
        template("add_generation_prompt", "false"),
    ),
    "earlier turns rewritten": (
        "chat.prefix",
        "warn",
        "not the beginning",
        template("{{ m.content }}", "{{ '!' * loop.revindex0 * (loop.length > 2) }}{{ m.content }}"),
    ),
    "doubled end": (
        "chat.prefix",
        "warn",
        "twice",
        template("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
    ),
    "two templates": (
        "chat.agrees",
        "fail",
        "different prompts",
        lambda m: m.write("chat_template.jinja", TEMPLATE.replace("\n", ": ")),
    ),
    "byte-order mark": (
        "chat.agrees",
        "fail",
        "byte-order mark",
        steps(
            setting(NAMED, chat_template=...), lambda m: m.write("chat_template.jinja", "\ufeff" + TEMPLATE)
        ),
    ),
    "truncation left on": (
        "agreement.encode",
        "fail",
        "truncation",
        setting(TOKENIZER, truncation=truncation),
    ),
    "dropout left on": (
        "agreement.encode",
        "fail",
        "dropout",
        lambda m: m.edit(TOKENIZER, lambda t: t["model"].update(dropout=0.1)),
    ),
    "one id twice": (
        "agreement.encode",
        "fail",
        "to both",
        lambda m: m.edit(TOKENIZER, lambda t: t["model"]["vocab"].update(zzz=5)),
    ),
    "stale vocab.json": (
        "agreement.encode",
        "fail",
        "vocab.json",
        steps(older_pair, setting("vocab.json", a=65, b=64)),
    ),
    "stale merges.txt": (
        "agreement.encode",
        "fail",
        "merges.txt",
        steps(older_pair, lambda m: m.write("merges.txt", "i n\n")),
    ),
    "another pre-tokenizer": (
        "agreement.encode",
        "fail",
        "in two",
        setting(TOKENIZER, pre_tokenizer=bytes_only),
    ),
    "another decoder": ("roundtrip.text", "fail", "Ġ", setting(TOKENIZER, decoder={"type": "Fuse"})),
    "token added without a resize": (
        "weights.shapes",
        "fail",
        "resize_token_embeddings(3009)",
        lambda m: m.add_token("<|tool|>"),
    ),
    "embedding too small": (
        "weights.shapes",
        "fail",
        "has 2,000 rows",
        store(EMBEDDING, random(2000, WIDTH)),
    ),
    "vocab_size not updated": (
        "weights.shapes",
        "fail",
        "Set it to 3008",
        setting("config.json", vocab_size=4000),
    ),
    "only the embedding resized": (
        "weights.shapes",
        "fail",
        "together",
        store(EMBEDDING, random(ROWS + 8, WIDTH)),
    ),
    "input-only ids": ("weights.shapes", "warn", "Ids 3008 to 3015", vision),
    "no head": ("weights.shapes", "fail", "random head", store(HEAD, None)),
    "no head and no flag": (
        "weights.shapes",
        "fail",
        "is absent",
        steps(store(HEAD, None), setting("config.json", tie_word_embeddings=...)),
    ),
    "tied head trained apart": (
        "weights.shapes",
        "fail",
        "Set it to false",
        setting("config.json", tie_word_embeddings=True),
    ),
    "shard missing": (
        "weights.shapes",
        "fail",
        "00002-of-00002",
        steps(lambda m: m.shard(), lambda m: m.remove("model-00002-of-00002.safetensors")),
    ),
    "shard of an older save": (
        "weights.shapes",
        "fail",
        "older save",
        lambda m: m.save(m.tensors, "model-00001-of-00003.safetensors"),
    ),
    "index of another save": (
        "weights.shapes",
        "fail",
        "does not hold it",
        setting("model.safetensors.index.json", weight_map={"x.weight": "model.safetensors"}),
    ),
    "compiled model saved": ("weights.shapes", "fail", "torch.compile", renamed("_orig_mod.")),
    "adapter not merged": ("weights.shapes", "fail", "merge_and_unload", renamed("base_model.model.")),
    "saved from one rank": ("weights.shapes", "fail", "ZeRO-3", store(DOWN, numpy.zeros(0, "float32"))),
    "layers pruned": (
        "weights.shapes",
        "fail",
        "2 layers are stored",
        setting("config.json", num_hidden_layers=3),
    ),
    "tensor missing": ("weights.shapes", "fail", "is not stored", store(DOWN, None)),
    "another model's config": (
        "weights.shapes",
        "fail",
        "implies",
        setting("config.json", num_key_value_heads=4),
    ),
    "quantization left in the config": (
        "weights.shapes",
        "fail",
        "plain floats",
        setting("config.json", quantization_config={"load_in_4bit": True}),
    ),
    "quantization lost": (
        "weights.shapes",
        "fail",
        "does not say how",
        steps(lambda m: m.quantize_as_mlx(), setting("config.json", quantization=...)),
    ),
    "adapter of another rank": (
        "weights.shapes",
        "fail",
        "rank 4",
        steps(lambda m: m.make_adapter(), setting("adapter_config.json", r=8)),
    ),
    "empty adapter": (
        "weights.shapes",
        "fail",
        "no LoRA matrix",
        steps(lambda m: m.make_adapter(), lambda m: m.save({}, "adapter_model.safetensors")),
    ),
    "untrained adapter": ("weights.trained", "fail", "changes nothing", lambda m: m.make_adapter(b=0.0)),
    "untrained header": (
        "weights.trained",
        "fail",
        "<|turn|> (3002) in model.embed_tokens.weight is near zero",
        rows(EMBEDDING, TURN, 1e-20),
    ),
    "untrained and quantized": (
        "weights.trained",
        "fail",
        "near zero",
        steps(rows(EMBEDDING, TURN, 0), lambda m: m.quantize_as_mlx()),
    ),
    "resized with the mean": (
        "weights.trained",
        "fail",
        "cannot emit",
        rows(HEAD, STOP, lambda matrix: matrix.mean(axis=0)),
    ),
    "like a reserved token": (
        "weights.trained",
        "fail",
        "unused token",
        steps(tied, rows(EMBEDDING, STOP, lambda matrix: matrix[LAST])),
    ),
    "resized with noise": (
        "weights.trained",
        "warn",
        "as random",
        rows(EMBEDDING, TURN, (random(WIDTH) - 0.1) / 10),
    ),
    "untrained and unused": ("weights.trained", "warn", "Nothing in these files", rows(EMBEDDING, IMAGE, 0)),
    "untrained image token": (
        "weights.trained",
        "fail",
        "<|image|>",
        steps(vision, rows(EMBEDDING, IMAGE, 1e-9)),
    ),
    "head padded with -inf": (
        "weights.trained",
        "fail",
        "8 rows from 3008",
        steps(vision, pad_head(-numpy.inf)),
    ),
    "head padded with zeros": ("weights.trained", "warn", "from 3008", steps(vision, pad_head(0))),
    "one NaN in the head": ("weights.trained", "fail", "row 1234", rows(HEAD, (1234, 7), numpy.nan)),
    "NaN in a layer": ("weights.trained", "fail", "diverged", rows(DOWN, 0, numpy.nan)),
    "blank embedding": ("weights.trained", "fail", "Most rows", rows(EMBEDDING, slice(None), 0)),
}

# These leave the model healthy.
VARIANTS = {
    "as it is": lambda m: None,
    "tied": tied,
    "tied, with the head stored too": lambda m: [tied(m), m.store({HEAD: m.tensors[EMBEDDING]})],
    "sharded": lambda m: m.shard(),
    "quantized by MLX": lambda m: m.quantize_as_mlx(),
    "float16": lambda m: m.save({name: tensor.astype("float16") for name, tensor in m.tensors.items()}),
    "spare rows": steps(
        tied, store(EMBEDDING, random(ROWS + 56, WIDTH)), setting("config.json", vocab_size=ROWS + 56)
    ),
    "untrained pad and reserved rows": rows(EMBEDDING, [PAD, RESERVED, LAST], 0),
    "a mask of -inf": store("model.layers.0.masked_bias", numpy.float32([-numpy.inf])),
    "an adapter": lambda m: m.make_adapter(),
    "with vocab.json and merges.txt": older_pair,
    "template in its own file": steps(
        setting(NAMED, chat_template=...),
        lambda m: m.write("chat_template.jinja", TEMPLATE.replace("\n", "\r\n")),
    ),
    "template of a processor": steps(
        setting(NAMED, chat_template=...), setting("chat_template.json", chat_template=TEMPLATE)
    ),
    "named templates": setting(
        NAMED, chat_template=[{"name": "tools", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    ),
    "template marks generation": template(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    ),
    "template takes no system message": template(
        "<|turn|>{{", "{{ raise_exception('') if m.role == 'system' }}<|turn|>{{"
    ),
    "tokens as objects": setting(NAMED, eos_token={"__type": "AddedToken", "content": "<|stop|>"}),
    "one stop id": setting(GENERATION, eos_token_id=STOP),
    "no generation config": lambda m: m.remove(GENERATION),
    "nested config": lambda m: [m.remove("config.json"), m.set("config.json", text_config=CONFIG)],
    "byte-order marks": lambda m: [
        m.write(f.name, b"\xef\xbb\xbf" + f.read_bytes()) for f in m.path.glob("*.json")
    ],
}


def replaced(index, value):
    return lambda values: [*values[:index], value, *values[index + 1 :]]


def metadata(**values):
    return {"values": {f"tokenizer.ggml.{key}": value for key, value in values.items()}}


def embedding_with_zero_row(id):
    return random(ROWS, WIDTH) * (numpy.arange(ROWS) != id)[:, None]


# The damage is what `Folder.convert` is given.
GGUF_FAULTS = {
    "GPT-2's splitting": ("agreement.encode", "fail", "pre in model.gguf is gpt-2", metadata(pre="gpt-2")),
    "default splitting": ("agreement.encode", "fail", "is default", metadata(pre="default")),
    "no splitting": ("agreement.encode", "fail", "is absent", metadata(pre=None)),
    "no merges": ("agreement.encode", "fail", "merges", metadata(merges=None)),
    "a token twice": ("agreement.encode", "fail", "at both 0 and 9", metadata(tokens=replaced(9, "!"))),
    "BOS is text": ("special.ids", "fail", 'the text "," (11)', metadata(bos_token_id=11)),
    "marker stored as text": (
        "special.stable",
        "fail",
        "type NORMAL",
        metadata(token_type=replaced(TURN, 1)),
    ),
    "EOS appended": ("special.bos", "fail", "add_eos_token", metadata(add_eos_token=True)),
    "wrong EOS": ("special.stop", "fail", "eos_token_id in model.gguf to 3003", metadata(eos_token_id=EOS)),
    "no EOS": ("special.stop", "fail", "takes id 11", metadata(eos_token_id=None)),
    "pad is text": ("pad.no_collision", "fail", "Use <|pad|>", metadata(padding_token_id=0)),
    "pad out of range": ("pad.no_collision", "fail", "no token", metadata(padding_token_id=ROWS)),
    "fewer head rows": (
        "weights.shapes",
        "fail",
        "output.weight has 3,000 rows",
        {"tensors": {"output.weight": random(ORDINARY, WIDTH)}},
    ),
    "wrong vocab_size": ("weights.shapes", "fail", "counts 5 tokens", {"values": {"llama.vocab_size": 5}}),
    "block missing": ("weights.shapes", "fail", "Layer 0", {"tensors": {"blk.0.attn_q.weight": None}}),
    "untrained row": (
        "weights.trained",
        "fail",
        "near zero",
        {"tensors": {"token_embd.weight": embedding_with_zero_row(TURN)}},
    ),
}
# These show only against the source.
CONVERSION_FAULTS = {
    "digits split": ("agreement.encode", "fail", "Set it to llama-bpe", metadata(pre="qwen2")),
    "another token": ("agreement.encode", "fail", "token at 300", metadata(tokens=replaced(300, "zzz"))),
    "merges cut short": (
        "agreement.encode",
        "fail",
        "merge at 100",
        metadata(merges=lambda merges: merges[:100]),
    ),
    "token renamed": (
        "special.ids",
        "fail",
        "<|image|> is 3005",
        metadata(tokens=replaced(IMAGE, "[PAD3005]")),
    ),
    "another BOS": ("special.ids", "fail", "Set it to 3000", metadata(bos_token_id=TURN)),
    "BOS turned off": ("special.bos", "fail", "Set it to true", metadata(add_bos_token=False)),
    "template lost": ("chat.agrees", "fail", "ChatML", {"values": {"tokenizer.chat_template": None}}),
    "older template": (
        "chat.agrees",
        "fail",
        "different prompts",
        {"values": {"tokenizer.chat_template": TEMPLATE + "!"}},
    ),
    "RoPE base lost": (
        "weights.shapes",
        "fail",
        "source has 500000",
        {"values": {"llama.rope.freq_base": None}},
    ),
    "head lost": ("weights.shapes", "fail", "no output.weight", {"tensors": {"output.weight": None}}),
}
