"""Reads chosen rows of a stored matrix as float32, and tells what state they are in."""

from __future__ import annotations

import functools
import itertools
import math
from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.folder import is_folder, setting
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.files.tensors import folder_tensors, gguf_tensors
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import read_json

NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
SAMPLED_ROWS = 1024


def row_bytes(tensor: dict[str, Any], ids: Any, length: int) -> Any:
    import numpy

    chunks = []
    with tensor["file"].open("rb", buffering=0) as stream:
        for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
            adjacent = [id for _, id in run]
            stream.seek(tensor["offset"] + adjacent[0] * length)
            chunks.append(stream.read(len(adjacent) * length))
    return numpy.frombuffer(b"".join(chunks), "u1").reshape(len(ids), length)


@operation(roles.Files.rows, when=is_folder)
def float_rows(folder: Path, ids: Any, name: str) -> Any:
    tensor = folder_tensors(folder)[name]
    if tensor["dtype"] not in NUMPY_TYPES:
        raise NotImplementedError(f"{name} is packed as {tensor['dtype']}, in a way that we do not read")
    length = math.prod(tensor["shape"][1:]) * int(NUMPY_TYPES[tensor["dtype"]][2])
    values = row_bytes(tensor, ids, length).view(NUMPY_TYPES[tensor["dtype"]])
    return (values.astype("u4") << 16).view("f4") if tensor["dtype"] == "BF16" else values.astype("f4")


@operation(roles.Files.rows, when=is_folder, mlx=True)
def mlx_rows(folder: Path, ids: Any, name: str) -> Any:
    """MLX packs whole numbers into a stream of bits, with a scale and a bias for each group of them."""
    import numpy

    module, config = name.removesuffix(".weight"), read_json(folder / "config.json").get("quantization") or {}
    own = config.get(module)
    group = (own if isinstance(own, dict) else config).get("group_size", 64)
    scales, biases = (float_rows(folder, ids, f"{module}.{part}")[..., None] for part in ("scales", "biases"))
    tensor = folder_tensors(folder)[name]
    stream = numpy.unpackbits(row_bytes(tensor, ids, 4 * tensor["shape"][1]), axis=1, bitorder="little")
    if stream.shape[1] % (scales.shape[1] * group):
        raise ValueError(f"{name} does not fit the group_size of {group} in config.json")
    bits = stream.reshape(len(ids), scales.shape[1], group, -1)
    numbers = sum(bits[..., place] << place for place in range(bits.shape[-1]))
    return (numbers * scales + biases).reshape(len(ids), -1)


@operation(roles.Files.rows, when=is_gguf)
def gguf_rows(file: Path, ids: Any, name: str) -> Any:
    import gguf
    import numpy

    tensor = gguf_tensors(file)[name]
    if tensor["dtype"] not in gguf.GGML_QUANT_SIZES:
        raise NotImplementedError(f"{name} has a type that this release of the gguf package does not know")
    kind = gguf.GGMLQuantizationType(tensor["dtype"])
    values, size = gguf.GGML_QUANT_SIZES[kind]
    stored = row_bytes(tensor, ids, tensor["shape"][-1] // values * size)
    try:
        with numpy.errstate(invalid="ignore"):
            return gguf.dequantize(stored, kind).astype("f4")
    except NotImplementedError:
        raise NotImplementedError(f"the gguf package cannot read {name}, which is {kind.name}") from None


@operation(roles.Files.not_finite)
def rows_not_finite(path: Path, span: list[Any], read: Any) -> list[int]:
    """`span` is a tensor's name, a first row, and the row after the last."""
    import numpy

    name, start, stop = span
    finite = numpy.isfinite(read(path, range(start, stop), name)).all(axis=1)
    return [start + int(index) for index in numpy.flatnonzero(~finite)]


@operation(roles.Files.zero)
def rows_of_zeros(path: Path, span: list[Any], read: Any) -> list[int]:
    name, start, stop = span
    return [start + index for index, row in enumerate(read(path, range(start, stop), name)) if not row.any()]


@operation(roles.Files.any_nonzero)
def any_nonzero(path: Path, spans: list[list[Any]], read: Any) -> bool:
    return any(read(path, range(start, stop), name).any() for name, start, stop in spans)


@operation(roles.Files.apart)
def distance_if_tied(path: Path, names: list[str], read: list[Any], ids: list[int], place: str) -> float:
    """How far a stored head is from the embedding that it is said to be, as a share of their size."""
    import numpy

    if not setting(path, place) or names[1] not in folder_tensors(path):
        return 0.0
    embedding, head = (reader(path, ids, name) for reader, name in zip(read, names, strict=True))
    return float(numpy.nan_to_num(numpy.linalg.norm(head - embedding) / numpy.linalg.norm(embedding)))


@functools.lru_cache(maxsize=2)
def typical(path: Path, name: str, read: Any, tokens: int) -> dict[str, Any]:
    """What the rows of this matrix are like, from a sample of them."""
    import numpy

    rows = numpy.nan_to_num(
        read(path, range(0, tokens, math.ceil(tokens / SAMPLED_ROWS)), name), posinf=0, neginf=0
    )
    norms, mean = numpy.linalg.norm(rows, axis=1), rows.mean(axis=0)
    spread = numpy.median(numpy.linalg.norm(rows - mean, axis=1))
    return {"norms": norms, "norm": numpy.median(norms), "mean": mean, "spread": spread}


@operation(roles.Files.blank)
def typical_norm(path: Path, name: str, read: Any, tokens: int) -> float:
    return float(typical(path, name, read, tokens)["norm"])


@operation(roles.Files.row_state)
def row_state(path: Path, id: int, name: str, read: Any, tokens: int, unused: list[int], noise: float) -> str:
    """Training moves a row away from each of the ways in which rows start out.

    `unused` are ids that no text holds, and `noise` is the deviation that new rows are drawn with.
    """
    import numpy

    usual, (row, *others) = typical(path, name, read, tokens), read(path, [id, *unused], name)
    norm, drawn = numpy.linalg.norm(row), noise * math.sqrt(len(row))
    if norm < 0.02 * usual["norm"]:
        return "near zero"
    if numpy.linalg.norm(row - usual["mean"]) < 0.1 * usual["spread"]:
        return "the mean of the other rows"
    if any(numpy.linalg.norm(row - other) < 0.02 * usual["spread"] for other in others):
        return "the same as that of an unused token"
    # The norm of a random row is within 3 deviations of `drawn`. That tells only where trained ones are not.
    margin = 3 * noise / math.sqrt(2)
    if abs(norm - drawn) < margin and numpy.mean(abs(usual["norms"] - drawn) < 3 * margin) < 0.002:
        return "as random as a new row"
    return "trained"
