"""How far one set of logits is from another. Repro scripts show these functions.

The error is the largest difference, in deviations of the reference, and is infinite on a NaN.
Passes after a refused step are absent from `actual`.
"""

from typing import Any

TOLERANCE = 1e-3  # in float32; docs/caches.md has the noise below it and the bugs above it


def error(actual: Any, reference: Any) -> float:
    import numpy as np

    live = ~(reference < -1e30)  # some models rule tokens out for good
    value = np.abs(actual[live] - reference[live]).max() / reference[live].std()
    return float("inf") if np.isnan(value) else float(value)


def agree(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    pairs = zip(actual, expected[: len(actual)], strict=True)
    return all(a.shape == e.shape and error(a, e) <= tolerance for a, e in pairs)


def near(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    """Whether most rows of the last pass agree. Rounding may send a few to other experts."""
    errors = sorted(map(error, actual[-1], expected[-1]))
    return errors[len(errors) // 2] <= tolerance
