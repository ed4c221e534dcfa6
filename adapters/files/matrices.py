"""Compares a stored tensor with its source, a few rows at a time.

A tensor is given by its `name`, its `shape` before any packing, and its `storage`: "float", "mlx" or "gguf".
Its rows are those of its last dimension, and start at `first_row` if several experts are stacked in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.rows import float_rows, gguf_rows, mlx_rows
from llm_conformance.adapters.files.tensors import folder_tensors
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.lora import lora_factors

VALUES_PER_CHUNK = 1 << 18  # so that a chunk stays in the processor's cache


def read_rows(path: Path, tensor: dict[str, Any], start: int, stop: int) -> Any:
    ids = range(tensor.get("first_row", 0) + start, tensor.get("first_row", 0) + stop)
    if tensor["storage"] == "float":
        return float_rows(path, ids, tensor["name"], tensor["shape"][-1])
    return (gguf_rows if tensor["storage"] == "gguf" else mlx_rows)(path, ids, tensor["name"])


def read_whole(folder: Path, name: str) -> Any:
    shape = folder_tensors(folder)[name]["shape"]
    return float_rows(folder, range(math.prod(shape[:-1])), name, shape[-1])


def rearranged(rows: Any, layout: str, head_size: int) -> Any:
    """What a converter makes of the rows. With "permuted", they are whole attention heads."""
    import numpy

    if layout == "permuted":
        width = rows.shape[1] if len(rows) > 1 else 1  # a bias is one row
        return rows.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2).reshape(rows.shape)
    if layout == "plus one":
        return rows + 1
    return -numpy.exp(rows) if layout == "negative exponential" else rows


def source_reader(plan: dict[str, Any], source: Path, adapter: Path | None) -> Callable[[int, int], Any]:
    """The function returns rows of the source's tensor, and what the adapter adds to them, if anything."""
    import numpy

    update, tensor = plan.get("update") or {}, plan["source"]
    if "replacement" in update:
        source = adapter or source
    if adapter and "a" in update:
        left, right = lora_factors(update, read_whole(adapter, update["a"]), read_whole(adapter, update["b"]))

    def read(start: int, stop: int) -> Any:
        if whole is not None:
            return whole[start:stop], None
        base = read_rows(source, tensor, start, stop)
        if not (adapter and "a" in update):
            return base, None
        delta = left[start:stop] @ right
        if "magnitude" in update:
            norms = (
                numpy.linalg.norm(base + delta, axis=1)
                / read_whole(adapter, update["magnitude"]).ravel()[start:stop]
            )
            delta = (base + delta) / norms[:, None] - base
        return base, delta

    whole = read_rows(source, tensor, 0, tensor["shape"][0]).T if plan["layout"] == "transposed" else None
    return read


@operation(roles.Files.distance)
def distance_from_source(
    path: Path, plan: dict[str, Any], source: Path, adapter: Path | None = None
) -> dict[str, Any]:
    """How far the `tensor` is from its `source`, with any `update` of the adapter and in the given `layout`.

    `distance` is relative to the source's norm, and `row_distance` that of the worst row. `slope` is the
    multiple of the source that fits best, and `applied` that of the update. Only one chunk in `stride` is
    read.
    """
    import numpy

    if plan["tensor"] is None:
        return {"absent": True}
    rows, width, head_size = plan["rows"], plan["width"], plan.get("head_size", 2)
    step = max(1, VALUES_PER_CHUNK // width // head_size) * head_size
    read_source, sums = source_reader(plan, source, adapter), numpy.zeros(6)
    row_errors, row_norms, starts = [], [], range(0, rows, step * plan.get("stride", 1))
    for start in starts:
        actual = read_rows(path, plan["tensor"], start, min(start + step, rows))
        base, delta = read_source(start, min(start + step, rows))
        base = rearranged(base, plan["layout"], head_size).reshape(actual.shape)
        expected = base
        if delta is not None:
            delta = rearranged(delta, plan["layout"], head_size)
            expected, change = base + delta, actual - base
            sums[3:] += [numpy.vdot(x, y) for x, y in ((change, delta), (delta, delta), (change, change))]
        error = actual - expected
        row_errors.append(numpy.einsum("ij,ij->i", error, error))
        row_norms.append(numpy.einsum("ij,ij->i", expected, expected))
        sums[:3] += [row_errors[-1].sum(), row_norms[-1].sum(), numpy.vdot(error, expected)]
    error_norm, norm, overlap, change_along_delta, delta_norm, change_norm = map(float, sums)
    norms = numpy.concatenate(row_norms)
    # A row's error is relative to the typical row, unless its own norm is larger. Tiny values underflow in
    # float16.
    floor = len(norms) * width * 1e-12
    by_row = numpy.sqrt(numpy.concatenate(row_errors) / numpy.maximum(norms, max(norm, floor) / len(norms)))
    worst = int(numpy.argmax(by_row))
    result = {
        "distance": math.sqrt(error_norm / max(norm, floor)),
        "slope": 1 + overlap / max(norm, floor),
        "row_distance": float(by_row[worst]),
        "row": starts[worst // step] + worst % step,
    }
    if delta_norm:
        applied = change_along_delta / delta_norm
        unexplained = max(0, change_norm - applied * change_along_delta)
        result |= {
            "update_size": math.sqrt(delta_norm / norm),
            "applied": applied,
            "applied_noise": math.sqrt(unexplained / delta_norm / (len(norms) * width)),
            "unexplained": math.sqrt(unexplained / norm),
            "is_base": change_norm == 0,
        }
    return result
