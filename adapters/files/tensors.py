"""Reads the names, shapes and offsets of tensors from safetensors and GGUF headers."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.folder import is_folder
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import read_json
from llm_conformance.fixtures.formats.gguf_file import Header, cached_header, split_gguf_files
from llm_conformance.fixtures.formats.layers import layer_shapes
from llm_conformance.fixtures.formats.safetensors_file import (
    SAFETENSORS_INDEX,
    TensorHeadersByName,
    safetensors_header,
    shard_names_in_index,
    weight_files,
)


@functools.lru_cache(maxsize=2)
def folder_tensors(folder: Path) -> TensorHeadersByName:
    return {
        name: tensor for file in weight_files(folder) for name, tensor in safetensors_header(file).items()
    }


@functools.lru_cache(maxsize=2)
def gguf_tensors(file: Path) -> TensorHeadersByName:
    headers = [cached_header(file), *(Header(part) for part in split_gguf_files(file)[1:] if part.exists())]
    return {name: tensor for header in headers for name, tensor in header.tensors.items()}


@operation(roles.Files.shape, when=is_folder)
def shape(folder: Path, tensor_name: str) -> list[int] | None:
    """The shape of the safetensors tensor `tensor_name`, or None if the checkpoint does not have it."""
    return folder_tensors(folder).get(tensor_name, {}).get("shape")


@operation(roles.Files.shape, when=is_gguf)
def gguf_shape(file: Path, tensor_name: str) -> list[int] | None:
    return gguf_tensors(file).get(tensor_name, {}).get("shape")


@operation(roles.Files.names, when=is_folder)
def names(folder: Path, tensor_name_regex: str) -> list[str]:
    """The names of the tensors that match a regular expression."""
    return list(filter(re.compile(tensor_name_regex).search, folder_tensors(folder)))


@operation(roles.Files.names, when=is_gguf)
def gguf_names(file: Path, tensor_name_regex: str) -> list[str]:
    """The names of the GGUF's tensors that match a regular expression."""
    return list(filter(re.compile(tensor_name_regex).search, gguf_tensors(file)))


@operation(roles.Files.absent, when=is_folder)
def absent_shards(folder: Path, _: object) -> list[str]:
    """The files that the safetensors index lists but that do not exist."""
    return [name for name in shard_names_in_index(folder) if not (folder / name).is_file()]


@operation(roles.Files.absent, when=is_gguf)
def absent_parts(file: Path, _: object) -> list[str]:
    """The files of a split GGUF that do not exist."""
    return [part.name for part in split_gguf_files(file) if not part.is_file()]


@operation(roles.Files.unindexed, when=is_folder)
def misplaced(folder: Path, _: object) -> list[str]:
    """The tensors that are missing from the shard where the index lists them. Missing shards are skipped."""
    headers = {file.name: safetensors_header(file) for file in weight_files(folder)}
    weight_map = read_json(folder / SAFETENSORS_INDEX).get("weight_map", {})
    return [name for name, file in weight_map.items() if file in headers and name not in headers[file]]


@operation(roles.Files.stale, when=is_folder)
def stale_files(folder: Path, _: object) -> list[str]:
    """The model*.safetensors files that are not part of the checkpoint that transformers loads."""
    return [
        file.name for file in sorted(folder.glob("model*.safetensors")) if file not in weight_files(folder)
    ]


@operation(roles.Files.head, when=is_folder)
def head_source(folder: Path, tie_embeddings_location: str, names: str, default: bool) -> str | None:
    """Where a loader gets the LM head: a stored tensor's name, "the embedding" if tied, or None."""
    config = read_json(folder / "config.json")
    tied = (config.get("text_config", {}) | config).get(tie_embeddings_location.rpartition(" ")[2], default)
    return next(filter(re.compile(names).search, folder_tensors(folder)), "the embedding" if tied else None)


@operation(roles.Files.packing, when=is_folder)
def packing(folder: Path, _: object) -> dict[str, bool]:
    """Whether the config declares a quantization, and whether the weights look quantized.

    "packed" means that a tensor has a name that only quantizers use. "narrow" is weaker evidence: a matrix
    of integers or of floats below 16 bits, or a tensor that is named as a scale or a codebook.
    """
    config = read_json(folder / "config.json")
    keys = config.get("text_config", {}) | config
    declared = keys.get("quantization_config") or keys.get("quantization") or keys.get("compression_config")
    tensors = folder_tensors(folder)
    has_low_precision_matrix = any(
        tensor["dtype"].startswith(("F8", "F4", "U", "I8")) and len(tensor["shape"]) in (2, 3)
        for tensor in tensors.values()
    )
    return {
        "declared": bool(declared or any(folder.glob("*quant*config.json"))),
        "packed": any(re.search(r"\.(qweight|scales|absmax|weight_packed)$", name) for name in tensors),
        "narrow": has_low_precision_matrix or any("scale" in name or "codebook" in name for name in tensors),
    }


@operation(roles.Files.implied, when=is_folder)
def implied_shape(folder: Path, tensor_name: str, fused: bool) -> list[int]:
    """The shape that a tensor must have according to config.json."""
    config = read_json(folder / "config.json")
    config = config | (config.get("text_config") or {})
    shapes = layer_shapes(config, fused) | {".norm.weight": [config["hidden_size"]]}
    return next(shape for suffix, shape in shapes.items() if f".{tensor_name}".endswith(suffix))
