"""Reads a GGUF's header. `gguf.GGUFReader` makes an array per string, which takes 17 s on Llama 3."""

from __future__ import annotations

import functools
import mmap
import re
import struct
from pathlib import Path
from typing import Any

from llm_conformance.adapters.protocol import operation

STRING, ARRAY = 8, 9
TYPE_NAMES = ["u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "str", "arr", "u64", "i64", "f64"]
NUMBER_FORMATS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
# Gemma 3's metadata has 0.8 million values in 7 MB. Past a limit, the header raises MemoryError.
MOST_BYTES = 64 << 20
MOST_VALUES = 3_000_000
LONGEST_ARRAY = 2_000_000
MOST_KEYS = 100_000  # and as many tensors


class Header:
    """`values` and `types` by key, and `tensors` by name, with shapes as numpy orders them."""

    def __init__(self, file: Path) -> None:
        self.values: dict[str, Any] = {}
        self.types: dict[str, tuple[int, ...]] = {}  # an array's type is followed by its members'
        self.tensors: dict[str, dict[str, Any]] = {}
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as self._data:
            self._at = self._values = 0
            magic, version, tensor_count, key_count = self._take("4sIQQ")
            if magic != b"GGUF" or version not in (2, 3):
                raise ValueError("it does not start as a little-endian GGUF of version 2 or 3 does")
            for _ in range(self._count(key_count, MOST_KEYS)):
                [key], [kind] = self._strings(1), self._take("I")
                member, count = self._take("IQ") if kind == ARRAY else (kind, 1)
                members = self._members(member, self._count(count, LONGEST_ARRAY))
                self.values[key] = members if kind == ARRAY else members[0]
                self.types[key] = (kind, member) if kind == ARRAY else (kind,)
            for _ in range(self._count(tensor_count, MOST_KEYS)):
                [name], [dimensions] = self._strings(1), self._take("I")
                *shape, dtype, offset = self._take(f"{dimensions}QIQ")
                self.tensors[name] = {"file": file, "shape": shape[::-1], "dtype": dtype, "offset": offset}
        start = self._at + -self._at % self.values.get("general.alignment", 32)
        for tensor in self.tensors.values():
            tensor["offset"] += start

    def _take(self, layout: str) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize("<" + layout)
        self._require(self._at)
        return struct.unpack_from("<" + layout, self._data, start)

    def _require(self, end: int) -> None:
        if end > len(self._data):
            raise struct.error("a value runs past the end of the file")
        if end > MOST_BYTES:
            raise MemoryError(f"its metadata is larger than the limit of {MOST_BYTES >> 20} MB")

    def _count(self, count: int, most: int) -> int:
        self._values += count
        if count > most:
            raise MemoryError(f"it has a list of {count:,} entries, and the limit is {most:,}")
        if self._values > MOST_VALUES:
            raise MemoryError(f"its metadata has more values than the limit of {MOST_VALUES:,}")
        return count

    def _members(self, kind: int, count: int) -> list[Any]:
        if kind != STRING and kind not in NUMBER_FORMATS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        return self._strings(count) if kind == STRING else list(self._take(f"{count}{NUMBER_FORMATS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, at, length_at, strings = self._data, self._at, struct.Struct("<Q").unpack_from, []
        end = min(len(data), MOST_BYTES)
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0]
            if at > end:
                self._require(at)
            strings.append(data[start:at].decode(errors="surrogateescape"))
        self._at = at
        return strings


@functools.lru_cache(maxsize=1)
def first_header(file: Path) -> Header:
    return Header(file)


def metadata(file: Path) -> dict[str, Any]:
    return first_header(file).values


def parts(file: Path) -> list[Path]:
    """All files of a split GGUF, by the name of any one."""
    split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file.name)
    if not split:
        return [file]
    numbers = range(1, max(1, int(split[2])) + 1)
    return [file.with_name(f"{split[1]}-{number:05}-of-{split[2]}.gguf") for number in numbers]


def is_gguf(path: Path) -> bool:
    return path.is_file()


@operation("files.setting", when=is_gguf, ids=True)
def gguf_value(file: Path, key: str) -> Any:
    return metadata(file).get(key)


@operation("files.value_type", when=is_gguf)
def gguf_value_type(file: Path, key: str) -> str:
    return TYPE_NAMES[first_header(file).types[key][0]]


@operation("files.length", when=is_gguf)
def gguf_length(file: Path, key: str) -> int:
    return len(metadata(file).get(key, []))


@functools.lru_cache(maxsize=1)
def token_ids(file: Path) -> dict[str, int]:
    return {text: id for id, text in enumerate(metadata(file)["tokenizer.ggml.tokens"])}


@operation("files.token_id", when=is_gguf)
def gguf_token_id(file: Path, text: str) -> int | None:
    return token_ids(file).get(text)


@operation("files.token_type", when=is_gguf)
def gguf_token_type(file: Path, id: int) -> str:
    names = {2: "UNKNOWN", 3: "CONTROL", 4: "USER_DEFINED", 5: "UNUSED", 6: "BYTE"}
    types = metadata(file).get("tokenizer.ggml.token_type", [])
    return names.get(types[id], "NORMAL") if id < len(types) else "NORMAL"
