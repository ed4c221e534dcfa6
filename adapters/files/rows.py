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
SMALLEST_BLOCK = 16  # of values that a quantizer gives one scale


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
        raise NotImplementedError(f"packed-safetensors: {name} is stored as {tensor['dtype']}")
    length = math.prod(tensor["shape"][1:]) * int(NUMPY_TYPES[tensor["dtype"]][2])
    values = row_bytes(tensor, ids, length).view(NUMPY_TYPES[tensor["dtype"]])
    return (values.astype("u4") << 16).view("f4") if tensor["dtype"] == "BF16" else values.astype("f4")


@operation(roles.Files.rows, when=is_folder, mlx=True)
def mlx_rows(folder: Path, ids: Any, name: str) -> Any:
    """MLX packs numbers into a stream of bits, with a scale for each group of them.

    They are whole numbers with a bias, or else small floats whose scales are bytes.
    """
    import numpy

    module, config = name.removesuffix(".weight"), read_json(folder / "config.json").get("quantization") or {}
    own, tensors = config.get(module), folder_tensors(folder)
    group = (own if isinstance(own, dict) else config).get("group_size", 64)
    groups = tensors[f"{module}.scales"]["shape"][1]
    stream = numpy.unpackbits(
        row_bytes(tensors[name], ids, 4 * tensors[name]["shape"][1]), 1, bitorder="little"
    )
    if stream.shape[1] % (groups * group):
        raise ValueError(f"{name} does not fit the group_size of {group} in config.json")
    bits = stream.reshape(len(ids), groups, group, -1)
    numbers = sum(bits[..., place] << place for place in range(bits.shape[-1]))
    if f"{module}.biases" in tensors:
        scales, biases = (
            float_rows(folder, ids, f"{module}.{part}")[..., None] for part in ("scales", "biases")
        )
        return (numbers * scales + biases).reshape(len(ids), -1)
    coded = row_bytes(tensors[f"{module}.scales"], ids, groups)[..., None]
    scales = small_floats(4, 3)[coded] if group == 16 else 2.0 ** (coded - 127.0)  # nvfp4, or mxfp4 and mxfp8
    values = small_floats(2, 1) if bits.shape[-1] == 4 else small_floats(4, 3)
    return (values[numbers] * scales).reshape(len(ids), -1)


def small_floats(exponent_bits: int, mantissa_bits: int) -> Any:
    """The value of each bit pattern, with the sign in the highest bit."""
    import numpy

    exponent, mantissa = numpy.divmod(numpy.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponent > 0) + mantissa / (1 << mantissa_bits)) * 2.0 ** (numpy.maximum(exponent, 1) - bias)
    return numpy.concatenate([sizes, -sizes])


@operation(roles.Files.rows, when=is_gguf)
def gguf_rows(file: Path, ids: Any, name: str) -> Any:
    import gguf
    import numpy

    tensor = gguf_tensors(file)[name]
    if tensor["dtype"] not in gguf.GGML_QUANT_SIZES:
        raise NotImplementedError(f"gguf-dequantization: {name} has the unknown type {tensor['dtype']}")
    kind = gguf.GGMLQuantizationType(tensor["dtype"])
    values, size = gguf.GGML_QUANT_SIZES[kind]
    stored = row_bytes(tensor, ids, tensor["shape"][-1] // values * size)
    try:
        with numpy.errstate(invalid="ignore"):
            return gguf.dequantize(stored, kind).astype("f4")
    except NotImplementedError:
        raise NotImplementedError(f"gguf-dequantization: {name} is {kind.name}") from None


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
def row_state(
    path: Path,
    id: int,
    name: str,
    read: Any,
    tokens: int,
    unused: list[int],
    noise: float,
    rounding: float,
    alike: float = 0.02,
) -> str:
    """Training moves a row away from each of the ways in which rows start out.

    `unused` are ids that no text holds, and `noise` is the deviation that new rows are drawn with.
    `rounding` is the share of its norm by which quantization moves a row. Two rows are `alike` within
    this share of the rows' usual distance from their mean.
    """
    import numpy

    usual = typical(path, name, read, tokens)
    row, *others = read(path, [id, *(other for other in unused if other != id)], name)
    norm, drawn = numpy.linalg.norm(row), noise * math.sqrt(len(row))
    if norm < 0.02 * usual["norm"]:
        return "near zero"
    if numpy.linalg.norm(row - usual["mean"]) < math.hypot(0.1 * usual["spread"], 1.2 * rounding * norm):
        return "the mean of the other rows"
    # Rows that are alike round alike, but for the values that a step of the grid falls between.
    near = alike * usual["spread"]
    near = max(near, math.sqrt(2.8 * near * rounding * norm))
    if any(numpy.linalg.norm(row - other) < near for other in others):
        return "the same as that of an unused token"
    # The norm of a random row is within 3 deviations of `drawn`. That tells only where trained ones are not.
    margin = 3 * noise / math.sqrt(2)
    if abs(norm - drawn) < margin and numpy.mean(abs(usual["norms"] - drawn) < 3 * margin) < 0.002:
        return "as random as a new row"
    return "trained"


@operation(roles.Files.moved)
def row_has_moved(
    path: Path, id: int, name: str, read: Any, base: Path, base_name: str, read_base: Any
) -> bool:
    """Casts, weight decay and quantization keep the order of the values in a block. Training does not."""
    import numpy

    [row], [before] = read(path, [id], name), read_base(base, [id], base_name)
    if len(row) != len(before) or not before.any():
        return bool(row.any())
    blocks = [each.reshape(-1, 1, math.gcd(len(row), SMALLEST_BLOCK)) for each in (row, before)]
    now, then = (numpy.sign(each - each.swapaxes(1, 2)) for each in blocks)
    return bool((now * then < 0).any())
