"""Faults in a GGUF, in the same format as in faults.py."""

import numpy

from folders.writer import (
    EOS,
    HIDDEN_SIZE,
    IMAGE,
    ORDINARY_TOKEN_COUNT,
    ROWS,
    TEMPLATE,
    TURN,
    random,
)


def replace_item(index, value):
    return lambda values: [*values[:index], value, *values[index + 1 :]]


def tokenizer_metadata(**values):
    return {"values": {f"tokenizer.ggml.{key}": value for key, value in values.items()}}


def embedding_with_zero_row(id):
    return random(ROWS, HIDDEN_SIZE) * (numpy.arange(ROWS) != id)[:, None]


# The last item is the keyword arguments for `Folder.convert`.
BLOCK_TENSORS = [
    *("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_norm", "ffn_gate", "ffn_up", "ffn_down"),
]
GGUF_FAULTS = {
    "an integer where a float belongs": (
        "agreement.config",
        "fail",
        "is stored as u32",
        {"values": {"llama.rope.freq_base": 500000}},
    ),
    "GPT-2's pre-tokenizer": (
        "agreement.encode",
        "fail",
        "pre in model.gguf is gpt-2",
        tokenizer_metadata(pre="gpt-2"),
    ),
    "default pre-tokenizer": ("agreement.encode", "fail", "is default", tokenizer_metadata(pre="default")),
    "no pre-tokenizer": ("agreement.encode", "fail", "is missing", tokenizer_metadata(pre=None)),
    "unknown pre-tokenizer": (
        "agreement.encode",
        "fail",
        "unknown pre-tokenizer type",
        tokenizer_metadata(pre="my-bpe"),
    ),
    "no merges": ("agreement.encode", "fail", "merges", tokenizer_metadata(merges=None)),
    "a token twice": (
        "agreement.encode",
        "fail",
        "at ids 0 and 9",
        tokenizer_metadata(tokens=replace_item(9, "!")),
    ),
    "BOS is text": (
        "special.ids",
        "fail",
        'the ordinary token "," (11)',
        tokenizer_metadata(bos_token_id=11),
    ),
    "marker stored as text": (
        "special.stable",
        "fail",
        "type NORMAL",
        tokenizer_metadata(token_type=replace_item(TURN, 1)),
    ),
    "EOS appended": ("special.bos", "fail", "add_eos_token", tokenizer_metadata(add_eos_token=True)),
    "wrong EOS": (
        "special.stop",
        "fail",
        "eos_token_id in model.gguf to 3003",
        tokenizer_metadata(eos_token_id=EOS),
    ),
    "no EOS": ("special.stop", "fail", "uses id 11", tokenizer_metadata(eos_token_id=None)),
    "pad is text": ("pad.no_collision", "fail", "Use <|pad|>", tokenizer_metadata(padding_token_id=0)),
    "pad out of range": (
        "pad.no_collision",
        "fail",
        "not in the vocabulary",
        tokenizer_metadata(padding_token_id=ROWS),
    ),
    "fewer head rows": (
        "weights.shapes",
        "fail",
        "output.weight has 3,000 rows",
        {"tensors": {"output.weight": random(ORDINARY_TOKEN_COUNT, HIDDEN_SIZE)}},
    ),
    "wrong vocab_size": ("weights.shapes", "fail", "counts 5 tokens", {"values": {"llama.vocab_size": 5}}),
    "block missing": (
        "weights.shapes",
        "fail",
        "layer 0 is missing",
        {"tensors": {f"blk.0.{name}.weight": None for name in BLOCK_TENSORS}},
    ),
    "untrained row": (
        "weights.trained",
        "fail",
        "near zero",
        {"tensors": {"token_embd.weight": embedding_with_zero_row(TURN)}},
    ),
}
# These can be found only by comparing the GGUF with its source folder.
CONVERSION_FAULTS = {
    "digits split": ("agreement.encode", "fail", "Set it to llama-bpe", tokenizer_metadata(pre="qwen2")),
    "another listed pre-tokenizer": (
        "agreement.encode",
        "fail",
        "Set it to llama-bpe",
        tokenizer_metadata(pre="falcon"),
    ),
    "another model's width": (
        "weights.shapes",
        "fail",
        "is 512",
        {"values": {"llama.embedding_length": 512}},
    ),
    "another token": (
        "agreement.encode",
        "fail",
        "token at index 300",
        tokenizer_metadata(tokens=replace_item(300, "zzz")),
    ),
    "merges truncated": (
        "agreement.encode",
        "fail",
        "merge at index 100",
        tokenizer_metadata(merges=lambda merges: merges[:100]),
    ),
    "token renamed": (
        "special.ids",
        "fail",
        "<|image|> has the id 3005",
        tokenizer_metadata(tokens=replace_item(IMAGE, "[PAD3005]")),
    ),
    "another BOS": ("special.ids", "fail", "Set it to 3000", tokenizer_metadata(bos_token_id=TURN)),
    "BOS turned off": (
        "special.bos",
        "fail",
        "add_bos_token in model.gguf to true",
        tokenizer_metadata(add_bos_token=False),
    ),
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
        "source model has 500000",
        {"values": {"llama.rope.freq_base": None}},
    ),
    "head lost": ("weights.shapes", "fail", "no output.weight", {"tensors": {"output.weight": None}}),
}
