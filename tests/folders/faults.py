"""Faults that training, merging and converting leave in a model's tokenizer and config files.

Each entry is (the property that reports it, its status, a phrase in the summary, the function that damages
the folder).
"""

from folders.damage import (
    BYTE_LEVEL_PRE_TOKENIZER,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    TRUNCATION,
    add_vocab_and_merges_files,
    append_eos,
    apply_all,
    edit_added_token,
    edit_post_processor,
    edit_template,
    reencode_file,
    set_values,
)
from folders.writer import (
    EOS,
    LAST_RESERVED,
    RESERVED,
    ROWS,
    STOP,
    TURN,
)

TOKENIZER_FAULTS = {
    "token renamed in one file": (
        "special.ids",
        "fail",
        "gives <|tool|> the id 3006",
        lambda model: model.edit(
            TOKENIZER_CONFIG,
            lambda content: content["added_tokens_decoder"][str(RESERVED)].update(content="<|tool|>"),
        ),
    ),
    "stale added_tokens.json": (
        "special.ids",
        "fail",
        "gives it the id 3003",
        set_values("added_tokens.json", **{"<|stop|>": LAST_RESERVED}),
    ),
    "post-processor with another id": (
        "special.ids",
        "fail",
        "post_processor",
        edit_post_processor(lambda step: step["special_tokens"]["<|bos|>"].update(ids=[1])),
    ),
    "EOS not in the vocabulary": (
        "special.ids",
        "fail",
        "is </s>, which",
        set_values(TOKENIZER_CONFIG, eos_token="</s>"),
    ),
    "stale token map": (
        "special.ids",
        "fail",
        "special_tokens_map.json",
        set_values("special_tokens_map.json", bos_token="<|turn|>"),
    ),
    "another model's BOS id": (
        "special.ids",
        "fail",
        "Set it to 3000",
        set_values("config.json", bos_token_id=1),
    ),
    "another model's EOS id": (
        "special.ids",
        "fail",
        "Set it to 3003",
        set_values("config.json", eos_token_id=2),
    ),
    "image id past the tokenizer": (
        "special.ids",
        "fail",
        "not in the vocabulary",
        set_values("config.json", image_token_index=ROWS),
    ),
    "special token never added": (
        "special.ids",
        "fail",
        "lists <|tool|>",
        set_values(TOKENIZER_CONFIG, additional_special_tokens=["<|turn|>", "<|tool|>"]),
    ),
    "merges lost": (
        "agreement.encode",
        "fail",
        "has 0 entries",
        lambda model: model.edit(TOKENIZER_JSON, lambda content: content["model"].update(merges=[])),
    ),
    "rstrip in one file": ("agreement.encode", "fail", "rstrip", edit_added_token(STOP, rstrip=True)),
    "marker not in the vocabulary": (
        "special.stable",
        "warn",
        "<|role|>",
        edit_template("<|turn|>", "<|role|>"),
    ),
    "another model's template": (
        "special.stable",
        "fail",
        "<|im_end|>",
        edit_template("<|stop|>", "<|im_end|>"),
    ),
    "stop token not special": (
        "special.stable",
        "warn",
        "special in only one",
        edit_added_token(STOP, special=False),
    ),
    "token matches only as a whole word": (
        "special.stable",
        "fail",
        "single_word",
        edit_added_token(STOP, single_word=True),
    ),
    "add_eos_token left on": (
        "special.bos",
        "fail",
        "add_eos_token",
        set_values(TOKENIZER_CONFIG, add_eos_token=True),
    ),
    "EOS in the post-processor": ("special.bos", "fail", "appends <|stop|>", edit_post_processor(append_eos)),
    "BOS twice in the post-processor": (
        "special.bos",
        "fail",
        "2 times",
        edit_post_processor(lambda step: step["single"].insert(0, step["single"][0])),
    ),
    "BOS declared and not added": (
        "special.bos",
        "fail",
        "does not add",
        apply_all(
            set_values(TOKENIZER_CONFIG, add_bos_token=True), set_values(TOKENIZER_JSON, post_processor=None)
        ),
    ),
    "BOS twice in the template": (
        "special.bos",
        "fail",
        "twice",
        edit_template("{{ bos_token }}", "{{ bos_token }}<|bos|>"),
    ),
    "no BOS in the template": ("special.bos", "warn", "without BOS", edit_template("{{ bos_token }}", "")),
    "turn end does not stop": (
        "special.stop",
        "fail",
        "Add 3003 to eos_token_id in generation_config.json",
        set_values(GENERATION_CONFIG, eos_token_id=EOS),
    ),
    "nothing stops": (
        "special.stop",
        "fail",
        "no token is set to stop",
        set_values(GENERATION_CONFIG, eos_token_id=...),
    ),
    "template has no end token": (
        "special.stop",
        "fail",
        "contains no token",
        edit_template("<|stop|>", "\n"),
    ),
    "stop id is an ordinary token": (
        "special.stop",
        "fail",
        'the ordinary token "#"',
        set_values(GENERATION_CONFIG, eos_token_id=[2, STOP]),
    ),
    "stop id as a string": (
        "special.stop",
        "fail",
        '"3003"',
        set_values(GENERATION_CONFIG, eos_token_id=str(STOP)),
    ),
    "base model's EOS does not stop": (
        "special.stop",
        "fail",
        "Put 3003",
        apply_all(
            set_values(TOKENIZER_CONFIG, chat_template=...), set_values(GENERATION_CONFIG, eos_token_id=EOS)
        ),
    ),
    "pad is text": (
        "pad.no_collision",
        "fail",
        "Use <|pad|> (3004)",
        set_values(TOKENIZER_CONFIG, pad_token="!"),
    ),
    "pad id 0": (
        "pad.no_collision",
        "fail",
        'the ordinary token "!" (0)',
        set_values("config.json", pad_token_id=0),
    ),
    "pad not in the vocabulary": (
        "pad.no_collision",
        "fail",
        "has no row",
        set_values(TOKENIZER_CONFIG, pad_token="[PAD]"),
    ),
    "pad added without a resize": (
        "pad.no_collision",
        "fail",
        "only for ids up to 3007",
        apply_all(lambda model: model.add_token("[PAD]"), set_values(TOKENIZER_CONFIG, pad_token="[PAD]")),
    ),
    "pad is EOS": (
        "pad.no_collision",
        "warn",
        "never learns to stop",
        set_values(TOKENIZER_CONFIG, pad_token="<|stop|>"),
    ),
    "pad is in prompts": (
        "pad.no_collision",
        "warn",
        "also appears in prompts",
        set_values(GENERATION_CONFIG, pad_token_id=TURN),
    ),
    **{
        f"{name} as {encoding}": (
            "agreement.config",
            "fail",
            f"{name} was saved {phrase}",
            reencode_file(name, encoding),
        )
        for name in ("config.json", TOKENIZER_JSON, TOKENIZER_CONFIG, GENERATION_CONFIG)
        for encoding, phrase in {"utf-8-sig": "with a byte-order mark", "utf-16": "as UTF-16"}.items()
    },
    "a size as a float": (
        "agreement.config",
        "fail",
        "vocab_size in config.json is 3008.0",
        set_values("config.json", vocab_size=3008.0),
    ),
    "a length as a string": (
        "agreement.config",
        "fail",
        'model_max_length in tokenizer_config.json is "8"',
        set_values(TOKENIZER_CONFIG, model_max_length="8"),
    ),
    "a flag as a string": (
        "agreement.config",
        "fail",
        "any non-empty string as true",
        set_values(GENERATION_CONFIG, do_sample="false"),
    ),
    "RoPE scaling as a string": (
        "agreement.config",
        "fail",
        "should be an object",
        set_values("config.json", rope_scaling="linear"),
    ),
    "a nested number as a string": (
        "agreement.config",
        "fail",
        "rope_scaling.factor in config.json",
        set_values("config.json", rope_scaling={"factor": "2"}),
    ),
    "pad of -1": (
        "pad.no_collision",
        "fail",
        "pad_token_id in config.json is -1 (not in the vocabulary)",
        set_values("config.json", pad_token_id=-1),
    ),
    "truncation left on": (
        "agreement.encode",
        "fail",
        "truncation",
        set_values(TOKENIZER_JSON, truncation=TRUNCATION),
    ),
    "dropout left on": (
        "agreement.encode",
        "fail",
        "dropout",
        lambda model: model.edit(TOKENIZER_JSON, lambda content: content["model"].update(dropout=0.1)),
    ),
    "two tokens share an id": (
        "agreement.encode",
        "fail",
        "to both",
        lambda model: model.edit(TOKENIZER_JSON, lambda content: content["model"]["vocab"].update(zzz=5)),
    ),
    "stale vocab.json": (
        "agreement.encode",
        "fail",
        "vocab.json",
        apply_all(add_vocab_and_merges_files, set_values("vocab.json", a=65, b=64)),
    ),
    "stale merges.txt": (
        "agreement.encode",
        "fail",
        "merges.txt",
        apply_all(add_vocab_and_merges_files, lambda model: model.write("merges.txt", "i n\n")),
    ),
    "another pre-tokenizer": (
        "agreement.encode",
        "fail",
        "splits up",
        set_values(TOKENIZER_JSON, pre_tokenizer=BYTE_LEVEL_PRE_TOKENIZER),
    ),
    "another decoder": ("roundtrip.text", "fail", "Ġ", set_values(TOKENIZER_JSON, decoder={"type": "Fuse"})),
}
