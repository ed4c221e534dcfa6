"""The names, shapes and positions of stored tensors, from the headers alone."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.folder import is_folder
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import read_json
from llm_conformance.fixtures.formats.gguf_file import Header, first_header, parts
from llm_conformance.fixtures.formats.layers import layer_shapes
from llm_conformance.fixtures.formats.safetensors_file import (
    INDEX,
    Tensors,
    safetensors_header,
    shards,
    weight_files,
)


@functools.lru_cache(maxsize=2)
def folder_tensors(folder: Path) -> Tensors:
    return {
        name: tensor for file in weight_files(folder) for name, tensor in safetensors_header(file).items()
    }


@functools.lru_cache(maxsize=2)
def gguf_tensors(file: Path) -> Tensors:
    headers = [first_header(file), *(Header(part) for part in parts(file)[1:] if part.exists())]
    return {name: tensor for header in headers for name, tensor in header.tensors.items()}


@operation(roles.Files.shape, when=is_folder)
def shape(folder: Path, name: str) -> list[int] | None:
    return folder_tensors(folder).get(name, {}).get("shape")


@operation(roles.Files.shape, when=is_gguf)
def gguf_shape(file: Path, name: str) -> list[int] | None:
    return gguf_tensors(file).get(name, {}).get("shape")


@operation(roles.Files.names, when=is_folder)
def names(folder: Path, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern).search, folder_tensors(folder)))


@operation(roles.Files.names, when=is_gguf)
def gguf_names(file: Path, pattern: str) -> list[str]:
    return list(filter(re.compile(pattern).search, gguf_tensors(file)))


@operation(roles.Files.absent, when=is_folder)
def absent_shards(folder: Path, _: object) -> list[str]:
    return [name for name in shards(folder) if not (folder / name).is_file()]


@operation(roles.Files.absent, when=is_gguf)
def absent_parts(file: Path, _: object) -> list[str]:
    return [part.name for part in parts(file) if not part.is_file()]


@operation(roles.Files.unindexed, when=is_folder)
def misplaced(folder: Path, _: object) -> list[str]:
    """Tensors that the index promises in a file that is there and does not hold them."""
    held = {file.name: safetensors_header(file) for file in weight_files(folder)}
    places = read_json(folder / INDEX).get("weight_map", {})
    return [name for name, file in places.items() if file in held and name not in held[file]]


@operation(roles.Files.stale, when=is_folder)
def stale_files(folder: Path, _: object) -> list[str]:
    return [
        file.name for file in sorted(folder.glob("model*.safetensors")) if file not in weight_files(folder)
    ]


@operation(roles.Files.head, when=is_folder)
def head_source(folder: Path, place: str, names: str, default: bool) -> str | None:
    """Where the loaded model's head comes from: a stored tensor, "the embedding", or nowhere."""
    config = read_json(folder / "config.json")
    tied = (config.get("text_config", {}) | config).get(place.rpartition(" ")[2], default)
    return next(filter(re.compile(names).search, folder_tensors(folder)), "the embedding" if tied else None)


@operation(roles.Files.packing, when=is_folder)
def packing(folder: Path, _: object) -> dict[str, bool]:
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


@operation(roles.Files.implied, when=is_folder)
def implied_shape(folder: Path, name: str, fused: bool) -> list[int]:
    config = read_json(folder / "config.json")
    config = config | (config.get("text_config") or {})
    shapes = layer_shapes(config, fused) | {".norm.weight": [config["hidden_size"]]}
    return next(shape for ending, shape in shapes.items() if f".{name}".endswith(ending))
