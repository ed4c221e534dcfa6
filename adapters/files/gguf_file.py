"""What a GGUF's metadata says."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.gguf_file import first_header, metadata

TYPE_NAMES = ["u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "str", "arr", "u64", "i64", "f64"]


def is_gguf(path: Path) -> bool:
    return path.is_file()


@operation(roles.Files.setting, when=is_gguf, ids=True)
def gguf_value(file: Path, key: str) -> Any:
    return metadata(file).get(key)


@operation(roles.Files.value_type, when=is_gguf)
def gguf_value_type(file: Path, key: str) -> str:
    return TYPE_NAMES[first_header(file).types[key][0]]


@operation(roles.Files.length, when=is_gguf)
def gguf_length(file: Path, key: str) -> int:
    return len(metadata(file).get(key, []))


@functools.lru_cache(maxsize=1)
def token_ids(file: Path) -> dict[str, int]:
    return {text: id for id, text in enumerate(metadata(file)["tokenizer.ggml.tokens"])}


@operation(roles.Files.token_id, when=is_gguf)
def gguf_token_id(file: Path, text: str) -> int | None:
    return token_ids(file).get(text)


@operation(roles.Files.token_type, when=is_gguf)
def gguf_token_type(file: Path, id: int) -> str:
    names = {2: "UNKNOWN", 3: "CONTROL", 4: "USER_DEFINED", 5: "UNUSED", 6: "BYTE"}
    types = metadata(file).get("tokenizer.ggml.token_type", [])
    return names.get(types[id], "NORMAL") if id < len(types) else "NORMAL"
