"""How far one set of logits is from another. Repro scripts show these functions.

The error is the largest difference, in deviations of the reference. A NaN or a missing row makes it infinite.
"""

from typing import Any

TOLERANCE = 1e-3  # in float32; docs/caches.md has the noise below it and the bugs above it


def error(actual: Any, reference: Any) -> float:
    import numpy as np

    if actual.shape != reference.shape or not actual.size:
        return float("inf")
    live = ~(reference < -1e30)  # some models rule tokens out for good
    value = np.abs(actual[live] - reference[live]).max() / reference[live].std()
    return float("inf") if np.isnan(value) else float(value)


def agree(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    return len(actual) == len(expected) > 0 and max(map(error, actual, expected)) <= tolerance


def near(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    """Whether most rows of the last pass agree. Rounding may send a few to other experts."""
    if not actual or not len(actual[-1]) == len(expected[-1]) > 0:
        return False
    errors = sorted(map(error, actual[-1], expected[-1]))
    return errors[len(errors) // 2] <= tolerance


def rounded(e: float) -> float | None:
    """An error as reports show it. An infinite one is null."""
    return float(f"{e:.2g}") if e < float("inf") else None
