"""The names, shapes and positions of stored tensors, from the headers alone."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

from llm_conformance.adapters.files.folder import is_folder, read_json
from llm_conformance.adapters.files.gguf_file import Header, first_header, is_gguf, parts
from llm_conformance.adapters.protocol import operation

INDEX = "model.safetensors.index.json"
LARGEST_HEADER = 100_000_000  # the format's own limit

Tensors = dict[str, dict[str, Any]]


def safetensors_header(file: Path) -> Tensors:
    """The library cannot give rows of bfloat16 to numpy, so we keep the offsets ourselves."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > LARGEST_HEADER:
            raise ValueError("it does not start with the length of a header")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    for tensor in header.values():
        tensor["file"] = file
        tensor["offset"], tensor["end"] = (8 + length + at for at in tensor["data_offsets"])
    return header


def shards(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or else all that there are."""
    present = {file.name: file for file in sorted(folder.glob("[!.]*.safetensors"))}
    for names in (["model.safetensors"], shards(folder), ["adapter_model.safetensors"], list(present)):
        if files := [present[name] for name in names if name in present]:
            return files
    return []


@functools.lru_cache(maxsize=2)
def folder_tensors(folder: Path) -> Tensors:
    return {
        name: tensor for file in weight_files(folder) for name, tensor in safetensors_header(file).items()
    }


@functools.lru_cache(maxsize=2)
def gguf_tensors(file: Path) -> Tensors:
    headers = [first_header(file), *(Header(part) for part in parts(file)[1:] if part.exists())]
    return {name: tensor for header in headers for name, tensor in header.tensors.items()}


@operation("files.shape", when=is_folder)
def shape(folder: Path, name: str) -> list[int] | None:
    return folder_tensors(folder).get(name, {}).get("shape")


@operation("files.shape", when=is_gguf)
def gguf_shape(file: Path, name: str) -> list[int] | None:
    return gguf_tensors(file).get(name, {}).get("shape")


@operation("files.names", when=is_folder)
def names(folder: Path, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern).search, folder_tensors(folder)))


@operation("files.names", when=is_gguf)
def gguf_names(file: Path, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern).search, gguf_tensors(file)))


def rows_in(shape: list[int] | None) -> int | None:
    return shape[0] if shape else None


def layer_numbers(names: list[str], prefix: str) -> list[int]:
    return sorted({int(name.removeprefix(prefix).partition(".")[0]) for name in names})


@operation("files.absent", when=is_folder)
def absent_shards(folder: Path, _: Any) -> list[str]:
    return [name for name in shards(folder) if not (folder / name).is_file()]


@operation("files.absent", when=is_gguf)
def absent_parts(file: Path, _: Any) -> list[str]:
    return [part.name for part in parts(file) if not part.is_file()]


@operation("files.unindexed", when=is_folder)
def misplaced(folder: Path, _: Any) -> list[str]:
    """Tensors that the index promises in a file that is there and does not hold them."""
    held = {file.name: safetensors_header(file) for file in weight_files(folder)}
    places = read_json(folder / INDEX).get("weight_map", {})
    return [name for name, file in places.items() if file in held and name not in held[file]]


@operation("files.stale", when=is_folder)
def stale_files(folder: Path, _: Any) -> list[str]:
    return [
        file.name for file in sorted(folder.glob("model*.safetensors")) if file not in weight_files(folder)
    ]


@operation("files.head", when=is_folder)
def head_source(folder: Path, place: str, names: str, default: bool) -> str | None:
    """Where the loaded model's head comes from: a stored tensor, "the embedding", or nowhere."""
    config = read_json(folder / "config.json")
    tied = (config.get("text_config", {}) | config).get(place.rpartition(" ")[2], default)
    return next(filter(re.compile(names).search, folder_tensors(folder)), "the embedding" if tied else None)


@operation("files.packing", when=is_folder)
def packing(folder: Path, _: Any) -> dict[str, bool]:
    """Whether the config says that the weights are quantized, and whether they are."""
    config, marks = read_json(folder / "config.json"), re.compile(r"\.(qweight|scales|absmax|weight_packed)$")
    keys = config.get("text_config", {}) | config
    declared = keys.get("quantization_config") or keys.get("quantization") or keys.get("compression_config")
    tensors = folder_tensors(folder).items()
    small = any(
        t["dtype"].startswith(("F8", "F4", "U", "I8")) and len(t["shape"]) in (2, 3) for _, t in tensors
    )
    return {
        "declared": bool(declared or any(folder.glob("*quant*config.json"))),
        "packed": any(marks.search(name) for name, _ in tensors),
        "narrow": small or any("scale" in name or "codebook" in name for name, _ in tensors),
    }
