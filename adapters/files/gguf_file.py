"""Reads settings and tokens from a GGUF's metadata."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.gguf_file import cached_header, metadata

GGUF_TYPE_NAMES = ["u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "str", "arr", "u64", "i64", "f64"]
# The GGUF key of each setting in config.json, without its prefix such as "llama.".
CONFIG_TO_GGUF_KEY = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_key_value_heads": "attention.head_count_kv",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "rope_scaling.factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}


def is_gguf(path: Path) -> bool:
    return path.is_file()


@operation(roles.Files.setting, when=is_gguf, ids=True)
def gguf_value(file: Path, key: str) -> Any:
    return metadata(file).get(key)


@operation(roles.Files.stated, when=is_gguf)
def stated_in_gguf(file: Path, config_key: str) -> Any:
    """The GGUF's value for a setting that is given by its name in config.json."""
    values, tensors = metadata(file), cached_header(file).tensors
    architecture = values.get("general.architecture")
    if config_key != "rope_scaling.rope_type":
        return values.get(f"{architecture}.{CONFIG_TO_GGUF_KEY.get(config_key)}")
    # These two types of RoPE scaling have no key, and are stored as tensors of factors.
    if "rope_factors_long.weight" in tensors or "rope_freqs.weight" in tensors:
        return "llama3" if "rope_freqs.weight" in tensors else "longrope"
    return values.get(f"{architecture}.rope.scaling.type", "none").replace("none", "default")


@operation(roles.Files.value_type, when=is_gguf)
def gguf_value_type(file: Path, key: str) -> str:
    """The stored type of a GGUF metadata value, such as "u32"."""
    return GGUF_TYPE_NAMES[cached_header(file).types[key][0]]


@operation(roles.Files.length, when=is_gguf)
def gguf_length(file: Path, key: str) -> int:
    """The length of the array under a GGUF metadata key, or 0 if it is missing."""
    return len(metadata(file).get(key, []))


@functools.lru_cache(maxsize=1)
def ids_by_token(file: Path) -> dict[str, int]:
    return {text: id for id, text in enumerate(metadata(file)["tokenizer.ggml.tokens"])}


@operation(roles.Files.token_id, when=is_gguf)
def gguf_token_id(file: Path, text: str) -> int | None:
    return ids_by_token(file).get(text)


@operation(roles.Files.token_type, when=is_gguf)
def gguf_token_type(file: Path, id: int) -> str:
    names = {2: "UNKNOWN", 3: "CONTROL", 4: "USER_DEFINED", 5: "UNUSED", 6: "BYTE"}
    types = metadata(file).get("tokenizer.ggml.token_type", [])
    return names.get(types[id], "NORMAL") if id < len(types) else "NORMAL"
