"""How far one set of scores is from another. Repro scripts show these functions."""

from typing import Any

TOLERANCE = 1e-3  # in float32; docs/caches.md has the noise below it and the bugs above it


def error(actual: Any, reference: Any) -> float:
    """The largest difference, in deviations of the reference. Infinite if either holds a NaN."""
    import numpy as np

    live = ~(reference < -1e30)  # some models rule tokens out for good
    with np.errstate(all="ignore"):
        value = np.abs(actual - reference)[live].max() / reference[live].std()
    return float("inf") if np.isnan(value) else float(value)


def agree(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    """Whether each pass gave the expected rows. Passes after a refused step are left out of `actual`."""
    pairs = zip(actual, expected[: len(actual)], strict=True)
    return all(a.shape == e.shape and error(a, e) <= tolerance for a, e in pairs)
