"""What training, merging and converting do to a model's files.

Each entry is: the property that reports it, the status, words of the summary, and the damage.
"""

from folders.damage import (
    GENERATION,
    NAMED,
    TOKENIZER,
    added,
    append_eos,
    bytes_only,
    older_pair,
    processor,
    saved_as,
    setting,
    steps,
    template,
    truncation,
)
from folders.writer import (
    EOS,
    LAST,
    RESERVED,
    ROWS,
    STOP,
    TEMPLATE,
    TURN,
)

TOKENIZER_FAULTS = {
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
    "special token never added": (
        "special.ids",
        "fail",
        "has <|tool|>",
        setting(NAMED, additional_special_tokens=["<|turn|>", "<|tool|>"]),
    ),
    "merges lost": (
        "agreement.encode",
        "fail",
        "has 0 entries",
        lambda m: m.edit(TOKENIZER, lambda t: t["model"].update(merges=[])),
    ),
    "rstrip in one file": ("agreement.encode", "fail", "rstrip", added(STOP, rstrip=True)),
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
    **{
        f"{name} as {encoding}": (
            "agreement.config",
            "fail",
            f"{name} was saved {words}",
            saved_as(name, encoding),
        )
        for name in ("config.json", TOKENIZER, NAMED, GENERATION)
        for encoding, words in {"utf-8-sig": "with a byte-order mark", "utf-16": "as UTF-16"}.items()
    },
    "a size as a float": (
        "agreement.config",
        "fail",
        "vocab_size in config.json is 3008.0",
        setting("config.json", vocab_size=3008.0),
    ),
    "a length as text": (
        "agreement.config",
        "fail",
        'model_max_length in tokenizer_config.json is "8"',
        setting(NAMED, model_max_length="8"),
    ),
    "a flag as text": (
        "agreement.config",
        "fail",
        "any text for true",
        setting(GENERATION, do_sample="false"),
    ),
    "RoPE scaling as text": (
        "agreement.config",
        "fail",
        "should be an object",
        setting("config.json", rope_scaling="linear"),
    ),
    "a nested number as text": (
        "agreement.config",
        "fail",
        "rope_scaling.factor in config.json",
        setting("config.json", rope_scaling={"factor": "2"}),
    ),
    "pad of -1": (
        "pad.no_collision",
        "fail",
        "-1, which is no token, by pad_token_id in config.json",
        setting("config.json", pad_token_id=-1),
    ),
    "empty template": (
        "chat.prefix",
        "fail",
        "chat_template in tokenizer_config.json is empty",
        setting(NAMED, chat_template=""),
    ),
    "empty template file": (
        "chat.prefix",
        "fail",
        "chat_template.jinja is empty",
        lambda m: m.write("chat_template.jinja", "\n"),
    ),
    **{
        f"template crashes on {name}": (
            "chat.prefix",
            "fail",
            "ZeroDivisionError",
            template("{{ m.content }}", f"{{{{ m.content }}}}{{{{ 1 / 0 if {condition} }}}}"),
        )
        for name, condition in {
            "turn 2": "loop.index > 2",
            "turn 3": "loop.index > 4",
            "a system message": "m.role == 'system'",
        }.items()
    },
    "template refuses a second turn": (
        "chat.prefix",
        "warn",
        "single turns only",
        template("{{ bos_token }}", "{{ bos_token }}{{ raise_exception('one') if messages[1:] }}"),
    ),
    "template does not parse": ("chat.prefix", "fail", "TemplateSyntaxError", template("{% endfor %}", "")),
    "template leaves the sandbox": (
        "chat.prefix",
        "fail",
        "SecurityError",
        template("{{ bos_token }}", "{{ messages.append(1) }}"),
    ),
    "template for other keys": ("chat.prefix", "fail", "out of the prompt", template("m.content", "m.value")),
    "system message dropped": (
        "chat.prefix",
        "warn",
        "system message",
        template("in messages", "in messages if m.role != 'system'"),
    ),
    "no generation prompt": (
        "chat.prefix",
        "warn",
        "add_generation_prompt",
        template("add_generation_prompt", "false"),
    ),
    "generation prompt opens a user's turn": (
        "chat.prefix",
        "fail",
        "opens a user's turn",
        template("assistant\n", "assistant\n<|turn|>user\n"),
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
}
