"""Differences from a base model: accidental ones that must be reported, and intended ones that must pass.

A fault is (property, status, a phrase in the summary, the function that changes the model and its base).
"""

import json

import numpy

from folders.writer import (
    ADDED_TOKEN_FLAGS,
    BOS,
    EMBEDDING,
    EOS,
    HEAD,
    HIDDEN_SIZE,
    PAD,
    ROWS,
    STOP,
    TEMPLATE,
    TURN,
    random,
)

BASE_FAULTS, INTENDED_CHANGES = {}, {}
Q_PROJ = "model.layers.1.self_attn.q_proj.weight"
LINEAR_ROPE_SCALING = {"rope_type": "linear", "factor": 4.0}


def fault(property, status, phrase):
    def register(function):
        BASE_FAULTS[function.__name__] = (f"base.{property}", status, phrase, function)

    return register


def intended_change(phrase):
    def register(function):
        INTENDED_CHANGES[function.__name__] = (phrase, function)
        return function

    return register


def edit_added_token(model, text, **changes):
    model.edit(
        "tokenizer.json",
        lambda content: next(t for t in content["added_tokens"] if t["content"] == text).update(changes),
    )


def make_turn_row_untrained(*folders):
    for folder in folders:
        folder.set_rows(EMBEDDING, [TURN], 1e-4 * random(HIDDEN_SIZE))


@fault("tokenizer", "fail", "has ByteLevel, but the base model's has Split ByteLevel")
def split_step_lost(model, base):
    model.edit("tokenizer.json", lambda content: content["pre_tokenizer"]["pretokenizers"].pop(0))


@fault("tokenizer", "fail", "the normalizer in tokenizer.json has no steps")
def normalizer_lost(model, base):
    base.set("tokenizer.json", normalizer={"type": "NFC"})


@fault("tokenizer", "fail", "2 of the base model's tokens differ")
def tokens_swapped(model, base):
    def swap(content):
        vocab = content["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    model.edit("tokenizer.json", swap)


@fault("tokenizer", "fail", "different ids than in the base")
def token_swallows_space(model, base):
    edit_added_token(model, "<|turn|>", rstrip=True)


@fault("tokenizer", "fail", "Restore the decoder")
def decoder_lost(model, base):
    model.set("tokenizer.json", decoder=None)


@fault("tokenizer", "fail", "none was saved")
def tokenizer_not_saved(model, base):
    model.remove("tokenizer.json", "tokenizer_config.json")


@fault("special", "fail", "Set it to <|stop|>")
def eos_no_longer_ends_turns(model, base):
    model.set("tokenizer_config.json", eos_token="<|eos|>")


@fault("special", "fail", "as in the base")
def eos_reset_to_the_pretrained_base(model, base):
    base.set("tokenizer_config.json", chat_template=...)
    for folder in (model, base):
        folder.set("tokenizer_config.json", eos_token="<|eos|>")
        folder.set("generation_config.json", eos_token_id=EOS)


@fault("special", "fail", f"Add {STOP} to")
def stop_lost(model, base):
    model.set("generation_config.json", eos_token_id=EOS)


@fault("special", "warn", f"Add {EOS} to")
def generation_config_lost(model, base):
    model.remove("generation_config.json")


@fault("special", "fail", "but the base model's BOS is")
def bos_changed(model, base):
    model.set("tokenizer_config.json", bos_token="<|image|>")


@fault("special", "fail", "adds EOS to each text")
def eos_appended(model, base):
    model.set("tokenizer_config.json", add_eos_token=True)


@fault("special", "warn", f"the base model's adds <|bos|> ({BOS})")
def bos_no_longer_added(model, base):
    model.set("tokenizer.json", post_processor=None)


@fault("special", "warn", "pads with an end token")
def pad_is_eos(model, base):
    model.set("tokenizer_config.json", pad_token="<|stop|>")


@fault("special", "fail", 'The pad token is set to the ordinary token "!"')
def pad_is_a_word(model, base):
    model.set("tokenizer_config.json", pad_token="!")


@fault("special", "fail", "'the' is ordinary text in the base")
def word_made_special(model, base):
    id = model.json("tokenizer.json")["model"]["vocab"]["the"]
    model.edit(
        "tokenizer.json",
        lambda content: content["added_tokens"].insert(0, {"id": id, "content": "the", **ADDED_TOKEN_FLAGS}),
    )


@fault("special", "fail", "<|stop|> is a special token in the base")
def no_longer_special(model, base):
    edit_added_token(model, "<|stop|>", special=False)


@fault("special", "fail", "<|stop|> is a special token in the base")
def no_longer_special_and_unused_token_renamed(model, base):
    base.template("{{ m.content }}", "{{ m.content }}{{ '<|image|>' if m.image }}")
    edit_added_token(model, "<|image|>", content="<|other|>")
    edit_added_token(model, "<|stop|>", special=False)


@fault("special", "fail", f"<|turn|> has the id {TURN} in the base")
def added_token_renamed(model, base):
    edit_added_token(model, "<|turn|>", content="<|other|>")


@fault("template", "fail", "this model has none")
def template_lost(model, base):
    model.set("tokenizer_config.json", chat_template=...)


@fault("template", "fail", "the base model has '\\n")
def line_break_lost(model, base):
    model.template("}}\n{{", "}}{{")


@fault("template", "fail", "the base model has '<|turn|>assistant")
def generation_prompt_lost(model, base):
    model.template("if add_generation_prompt", "if false")


@fault("template", "fail", "the base model has '<|bos|>")
def bos_lost_from_template(model, base):
    model.template("{{ bos_token }}", "")


@fault("template", "warn", "Unless the model was fine-tuned on the new prompt")
def default_system_prompt(model, base):
    model.template("{{ bos_token }}", "{{ bos_token }}<|turn|>system\nBe brief.<|stop|>")


def rewrite_template(model, *changes):
    template = TEMPLATE
    for old, new in changes:
        assert old in template
        template = template.replace(old, new)
    model.set("tokenizer_config.json", chat_template=template)


EXTRA_LINE_BREAK = ("<|stop|>", "<|stop|>\n")
EXTRA_USER_TURN = ("assistant\n", "assistant\n<|stop|><|turn|>user\n")


@fault("template", "fail", "starts a user turn")
def generation_prompt_opens_a_users_turn(model, base):
    rewrite_template(model, EXTRA_LINE_BREAK, EXTRA_USER_TURN)


@fault("template", "fail", "starts a user turn")
def new_format_opens_a_users_turn(model, base):
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|eos|>{% endfor %}"
    model.set(
        "tokenizer_config.json", chat_template=turns + "{{ '<|assistant|><|user|>' * add_generation_prompt }}"
    )


@fault("template", "fail", "renders a different prompt")
def line_break_added_beside_a_system_prompt_with_markers(model, base):
    system = "{{ bos_token }}<|turn|>system\nUse <think></think><answer></answer>.<|stop|>"
    rewrite_template(model, EXTRA_LINE_BREAK, ("{{ bos_token }}", system))


@fault("template", "fail", "the base model has '<|bos|>")
def bos_replaced_by_a_system_prompt(model, base):
    model.template("{{ bos_token }}", "<|turn|>system\nBe brief.<|stop|>")


@fault("template", "fail", "fails on a chat")
def new_format_crashes_on_a_second_turn(model, base):
    turns = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ 1 / (3 - loop.index) }}{% endfor %}"
    model.set("tokenizer_config.json", chat_template=turns)


@fault("template", "warn", "look_up")
def tools_lost(model, base):
    base.template("{{ bos_token }}", "{{ bos_token }}{{ tools[0].function.name if tools }}")


@fault("config", "fail", "rope_theta is 10000.0 in config.json, but is 500000.0 in the base")
def theta_changed(model, base):
    model.set("config.json", rope_theta=..., rope_parameters={"rope_theta": 1e4, "rope_type": "default"})


@fault("config", "fail", "missing from config.json and defaults to 10000")
def theta_lost(model, base):
    model.set("config.json", rope_theta=...)


@fault("config", "fail", 'rope_scaling.rope_type is "default"')
def scaling_lost(model, base):
    base.set("config.json", rope_scaling=LINEAR_ROPE_SCALING)


@fault("config", "fail", "rope_scaling.factor is 2.0")
def factor_changed(model, base):
    base.set("config.json", rope_scaling=LINEAR_ROPE_SCALING)
    model.set("config.json", rope_scaling=LINEAR_ROPE_SCALING | {"factor": 2.0})


@fault("config", "fail", "sliding_window is null")
def window_lost(model, base):
    base.set("config.json", sliding_window=64)
    model.set("config.json", sliding_window=None)


@fault("config", "warn", "temperature in generation_config.json is missing")
def sampling_lost(model, base):
    base.set("generation_config.json", do_sample=True, temperature=0.6)
    model.set("generation_config.json", do_sample=True)


@fault("weights", "fail", f"{Q_PROJ} is missing")
def tensor_lost(model, base):
    model.store({Q_PROJ: None})


@fault("weights", "fail", "is missing from this model")
def wrapper_left_in_names(model, base):
    model.save({f"base_model.model.{name}": tensor for name, tensor in model.tensors.items()})


@fault("weights", "fail", "has the shape [32, 64]")
def tensor_resized(model, base):
    model.store({Q_PROJ: random(32, HIDDEN_SIZE)})


@fault("weights", "fail", "last tokens are lost")
def embedding_truncated(model, base):
    model.store({name: model.tensors[name][:PAD] for name in (EMBEDDING, HEAD)})


@fault("weights", "fail", "fine-tuning left it unchanged")
def row_left_untrained(model, base):
    make_turn_row_untrained(model, base)


@fault("weights", "fail", "fine-tuning left it unchanged")
def row_left_untrained_and_quantized(model, base):
    for folder in (model, base):
        folder.set_rows(EMBEDDING, [TURN], lambda matrix: matrix.mean(axis=0))
    model.quantize_as_mlx()


@fault("weights", "fail", "does not train embed_tokens")
def adapter_leaves_row_untrained(model, base):
    make_turn_row_untrained(base)
    model.make_adapter()


@fault("weights", "fail", "does not fit the base model's")
def adapter_of_another_base(model, base):
    model.make_adapter()
    base.store({"model.layers.0.self_attn.q_proj.weight": random(32, 32)})


@intended_change("new tokens, such as <|new|>")
def new_trained_token(model, base):
    model.add_token("<|new|>")
    model.template("{{ m.content }}", "{{ m.content }}{{ '<|new|>' if m.role == 'critic' }}")
    model.store(
        {name: numpy.vstack([model.tensors[name], random(1, HIDDEN_SIZE)]) for name in (EMBEDDING, HEAD)}
    )
    model.set("config.json", vocab_size=ROWS + 1)


@intended_change("a new chat template")
def new_format(model, base):
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}<|eos|>{% endfor %}"
    model.set("tokenizer_config.json", chat_template=template, eos_token="<|eos|>")


@intended_change("have been trained")
def chat_tuned(model, base):
    make_turn_row_untrained(base)
    base.set("tokenizer_config.json", chat_template=..., eos_token="<|eos|>")
    base.set("generation_config.json", eos_token_id=EOS)


@intended_change("have been trained")
def adapter_with_embedding(model, base):
    embedding = model.tensors[EMBEDDING]
    make_turn_row_untrained(base)
    model.make_adapter()
    model.save({f"base_model.model.{EMBEDDING}": embedding}, "adapter_model.safetensors")


@intended_change("")
def resaved_with_new_key_names(model, base):
    base.set("config.json", rope_scaling={"type": "linear", "factor": 4})
    model.set(
        "config.json",
        rope_theta=...,
        rope_parameters=LINEAR_ROPE_SCALING | {"rope_theta": 500000},
        dtype="bfloat16",
    )
    model.set("config.json", attention_bias=False, use_cache=False, head_dim=16)
    model.set("tokenizer_config.json", chat_template=..., added_tokens_decoder=...)
    model.write("chat_template.jinja", TEMPLATE)
    model.write("tokenizer.json", json.dumps(model.json("tokenizer.json"), indent=1))
    model.shard()


@intended_change("")
def quantized(model, base):
    model.quantize_as_mlx()


# The last item is the metadata that differs from a correct conversion.
BASE_CONVERSION_FAULTS = {
    "pre-tokenizer": ("base.tokenizer", "fail", "different ids", {"tokenizer.ggml.pre": "gpt-2"}),
    "unlisted pre-tokenizer": (
        "base.tokenizer",
        "fail",
        "Convert the model again",
        {"tokenizer.ggml.pre": "falcon"},
    ),
    "eos": ("base.special", "fail", "Set it to <|stop|>", {"tokenizer.ggml.eos_token_id": EOS}),
    "bos": ("base.special", "warn", "but this model does not", {"tokenizer.ggml.add_bos_token": False}),
    "template": ("base.template", "fail", "has none", {"tokenizer.chat_template": None}),
    "theta": ("base.config", "fail", "defaults to 10000", {"llama.rope.freq_base": None}),
}
