"""What goes wrong in a GGUF, listed as in file_faults."""

import numpy

from folders.writer import (
    EOS,
    IMAGE,
    ORDINARY,
    ROWS,
    TEMPLATE,
    TURN,
    WIDTH,
    random,
)


def replaced(index, value):
    return lambda values: [*values[:index], value, *values[index + 1 :]]


def metadata(**values):
    return {"values": {f"tokenizer.ggml.{key}": value for key, value in values.items()}}


def embedding_with_zero_row(id):
    return random(ROWS, WIDTH) * (numpy.arange(ROWS) != id)[:, None]


# The damage is what `Folder.convert` is given.
GGUF_FAULTS = {
    "a whole number where a float belongs": (
        "agreement.config",
        "fail",
        "is stored as u32",
        {"values": {"llama.rope.freq_base": 500000}},
    ),
    "GPT-2's splitting": ("agreement.encode", "fail", "pre in model.gguf is gpt-2", metadata(pre="gpt-2")),
    "default splitting": ("agreement.encode", "fail", "is default", metadata(pre="default")),
    "no splitting": ("agreement.encode", "fail", "is absent", metadata(pre=None)),
    "unknown splitting": ("agreement.encode", "fail", "unknown pre-tokenizer type", metadata(pre="my-bpe")),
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
    "another listed splitting": ("agreement.encode", "fail", "Set it to llama-bpe", metadata(pre="falcon")),
    "another model's width": (
        "weights.shapes",
        "fail",
        "is 512",
        {"values": {"llama.embedding_length": 512}},
    ),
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
