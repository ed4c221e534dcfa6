"""Reads rows of a stored matrix as float32, and checks whether they are finite, zero or untrained."""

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

NUMPY_DTYPE_BY_SAFETENSORS_DTYPE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
ROWS_SAMPLED_FOR_STATISTICS = 1024
MIN_QUANTIZATION_BLOCK_SIZE = 16  # the fewest values that share one scale in any quantization format


def read_row_bytes(tensor: dict[str, Any], ids: Any, bytes_per_row: int) -> Any:
    import numpy

    chunks = []
    with tensor["file"].open("rb", buffering=0) as stream:
        # Each run of consecutive ids is one read.
        runs = (
            [id for _, id in run]
            for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])
        )
        for consecutive in [ids] if isinstance(ids, range) and ids.step == 1 and ids else runs:
            stream.seek(tensor["offset"] + consecutive[0] * bytes_per_row)
            chunks.append(stream.read(len(consecutive) * bytes_per_row))
    return numpy.frombuffer(b"".join(chunks), "u1").reshape(len(ids), bytes_per_row)


@operation(roles.Files.rows, when=is_folder)
def float_rows(folder: Path, ids: Any, name: str, width: int = 0) -> Any:
    """Reads the rows `ids` of the unquantized safetensors tensor `name` as float32.

    By default a row is everything under one index of the first dimension.
    """
    tensor = folder_tensors(folder)[name]
    if tensor["dtype"] not in NUMPY_DTYPE_BY_SAFETENSORS_DTYPE:
        raise NotImplementedError(f"packed-safetensors: {name} is stored as {tensor['dtype']}")
    bytes_per_row = (width or math.prod(tensor["shape"][1:])) * int(
        NUMPY_DTYPE_BY_SAFETENSORS_DTYPE[tensor["dtype"]][2]
    )
    values = read_row_bytes(tensor, ids, bytes_per_row).view(
        NUMPY_DTYPE_BY_SAFETENSORS_DTYPE[tensor["dtype"]]
    )
    if tensor["dtype"] != "BF16":
        return values.astype("f4")
    widened = values.astype("u4")
    widened <<= 16
    return widened.view("f4")


@operation(roles.Files.rows, when=is_folder, mlx=True)
def mlx_rows(folder: Path, ids: Any, name: str) -> Any:
    """Dequantizes rows that MLX packed into a stream of bits, with one scale per group of values.

    The values are integers with a bias (affine mode), or 4-bit or 8-bit floats with one-byte scales.
    """
    import numpy

    module, config = name.removesuffix(".weight"), read_json(folder / "config.json").get("quantization") or {}
    module_config, tensors = config.get(module), folder_tensors(folder)
    group_size = (module_config if isinstance(module_config, dict) else config).get("group_size", 64)
    group_count, words = tensors[f"{module}.scales"]["shape"][-1], tensors[name]["shape"][-1]
    bits, remainder = divmod(32 * words, group_count * group_size)
    if remainder:
        raise ValueError(f"the shape of {name} does not match the group_size of {group_size} in config.json")
    packed = read_row_bytes(tensors[name], ids, 4 * words)
    if 8 % bits:
        stream = numpy.unpackbits(packed, 1, bitorder="little").reshape(len(ids), -1, bits)
        codes = numpy.packbits(stream, -1, bitorder="little")
    else:
        codes = numpy.stack([(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], axis=-1)
    codes = codes.reshape(len(ids), group_count, group_size)
    if f"{module}.biases" in tensors:
        scales = float_rows(folder, ids, f"{module}.scales", group_count)[..., None]
        biases = float_rows(folder, ids, f"{module}.biases", group_count)[..., None]
        return (codes * scales + biases).reshape(len(ids), -1)
    scale_codes = read_row_bytes(tensors[f"{module}.scales"], ids, group_count)[..., None]
    # nvfp4 has groups of 16 with FP8 scales. The scales of mxfp4 and mxfp8 are powers of two.
    scales = fp4_or_fp8_value_table(4, 3)[scale_codes] if group_size == 16 else 2.0 ** (scale_codes - 127.0)
    values = fp4_or_fp8_value_table(2, 1) if bits == 4 else fp4_or_fp8_value_table(4, 3)
    return (values[codes] * scales).reshape(len(ids), -1)


def fp4_or_fp8_value_table(exponent_bits: int, mantissa_bits: int) -> Any:
    """The value of each bit pattern of an FP4 or FP8 format. The highest bit is the sign."""
    import numpy

    exponent, mantissa = numpy.divmod(numpy.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    leading_bit = numpy.where(exponent > 0, 1, 0)  # subnormal numbers have none
    magnitudes = (leading_bit + mantissa / (1 << mantissa_bits)) * 2.0 ** (numpy.maximum(exponent, 1) - bias)
    return numpy.concatenate([magnitudes, -magnitudes])


@operation(roles.Files.rows, when=is_gguf)
def gguf_rows(file: Path, ids: Any, name: str) -> Any:
    """Reads and dequantizes the rows `ids` of the GGUF tensor `name`."""
    import gguf
    import numpy

    tensor = gguf_tensors(file)[name]
    if tensor["dtype"] not in gguf.GGML_QUANT_SIZES:
        raise NotImplementedError(f"gguf-dequantization: {name} has the unknown type {tensor['dtype']}")
    kind = gguf.GGMLQuantizationType(tensor["dtype"])
    values_per_block, bytes_per_block = gguf.GGML_QUANT_SIZES[kind]
    stored = read_row_bytes(tensor, ids, tensor["shape"][-1] // values_per_block * bytes_per_block)
    try:
        with numpy.errstate(invalid="ignore"):
            return gguf.dequantize(stored, kind).astype("f4")
    except NotImplementedError:
        raise NotImplementedError(f"gguf-dequantization: {name} is {kind.name}") from None


@operation(roles.Files.not_finite)
def rows_not_finite(path: Path, tensor_row_range: list[Any], read: Any) -> list[int]:
    """The rows that contain NaN or infinity. `tensor_row_range` is [tensor name, start row, stop row]."""
    import numpy

    name, start, stop = tensor_row_range
    finite = numpy.isfinite(read(path, range(start, stop), name)).all(axis=1)
    return [start + int(index) for index in numpy.flatnonzero(~finite)]


@operation(roles.Files.zero)
def rows_of_zeros(path: Path, tensor_row_range: list[Any], read: Any) -> list[int]:
    """The rows that are all zero. `tensor_row_range` is [tensor name, start row, stop row]."""
    name, start, stop = tensor_row_range
    return [start + index for index, row in enumerate(read(path, range(start, stop), name)) if not row.any()]


@operation(roles.Files.any_nonzero)
def any_nonzero(path: Path, tensor_row_ranges: list[list[Any]], read: Any) -> bool:
    """Whether any weight in these [tensor name, start row, stop row] ranges is not zero."""
    return any(read(path, range(start, stop), name).any() for name, start, stop in tensor_row_ranges)


@operation(roles.Files.tied_head_distance)
def distance_if_tied(
    path: Path, embedding_and_head_names: list[str], read: list[Any], ids: list[int], place: str
) -> float:
    """The relative distance between the stored LM head and the embedding, or 0 if they are not tied."""
    import numpy

    if not setting(path, place) or embedding_and_head_names[1] not in folder_tensors(path):
        return 0.0
    embedding, head = (
        reader(path, ids, name) for reader, name in zip(read, embedding_and_head_names, strict=True)
    )
    return float(numpy.nan_to_num(numpy.linalg.norm(head - embedding) / numpy.linalg.norm(embedding)))


@functools.lru_cache(maxsize=2)
def sampled_row_statistics(path: Path, name: str, read: Any, tokens: int) -> dict[str, Any]:
    """Statistics of a sample of the first `tokens` rows. "spread" is their median distance from the mean."""
    import numpy

    sample = read(path, range(0, tokens, math.ceil(tokens / ROWS_SAMPLED_FOR_STATISTICS)), name)
    rows = numpy.nan_to_num(sample, posinf=0, neginf=0)
    norms, mean = numpy.linalg.norm(rows, axis=1), rows.mean(axis=0)
    spread = numpy.median(numpy.linalg.norm(rows - mean, axis=1))
    return {"norms": norms, "median_norm": numpy.median(norms), "mean": mean, "spread": spread}


@operation(roles.Files.median_row_norm)
def typical_norm(path: Path, tensor_name: str, read: Any, tokens: int) -> float:
    """The median norm of a matrix's rows."""
    return float(sampled_row_statistics(path, tensor_name, read, tokens)["median_norm"])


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
    """Returns "trained", or the kind of initial value that a token's row still resembles.

    `unused` lists ids that never occur in text. `noise` is the standard deviation of a newly initialized
    row. `rounding` is the quantization error, as a fraction of a row's norm. Two rows count as equal if
    their distance is below `alike` times the median distance of a row from the mean row.
    """
    import numpy

    statistics = sampled_row_statistics(path, name, read, tokens)
    row, *unused_rows = read(path, [id, *(other for other in unused if other != id)], name)
    norm = numpy.linalg.norm(row)
    if norm < 0.02 * statistics["median_norm"]:
        return "near zero"
    distance_from_mean = numpy.linalg.norm(row - statistics["mean"])
    if distance_from_mean < math.hypot(0.1 * statistics["spread"], 1.2 * rounding * norm):
        return "the mean of the other rows"
    # Nearly equal rows quantize to the same values, except where a rounding boundary falls between them.
    tolerance = alike * statistics["spread"]
    tolerance = max(tolerance, math.sqrt(2.8 * tolerance * rounding * norm))
    if any(numpy.linalg.norm(row - other) < tolerance for other in unused_rows):
        return "the same as that of an unused token"
    # A random row's norm is within 3 standard deviations of `initial_norm`. That is evidence only if
    # almost no trained row has such a norm.
    initial_norm, margin = noise * math.sqrt(len(row)), 3 * noise / math.sqrt(2)
    fraction_with_that_norm = numpy.mean(abs(statistics["norms"] - initial_norm) < 3 * margin)
    if abs(norm - initial_norm) < margin and fraction_with_that_norm < 0.002:
        return "as random as a new row"
    return "trained"


@operation(roles.Files.moved)
def row_has_moved(
    path: Path, id: int, name: str, read: Any, base: Path, base_name: str, read_base: Any
) -> bool:
    """Whether training has changed a row from the base model's.

    Casts, weight decay and quantization preserve the order of the values within a block. Training does not.
    """
    import numpy

    [row], [base_row] = read(path, [id], name), read_base(base, [id], base_name)
    if len(row) != len(base_row) or not base_row.any():
        return bool(row.any())

    def pairwise_order(values: Any) -> Any:
        blocks = values.reshape(-1, 1, math.gcd(len(values), MIN_QUANTIZATION_BLOCK_SIZE))
        return numpy.sign(blocks - blocks.swapaxes(1, 2))

    return bool((pairwise_order(row) * pairwise_order(base_row) < 0).any())
