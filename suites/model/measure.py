"""The logit error, which measures how far logits are from a reference. Repro scripts include this code."""

from typing import Any

FLOAT32_TOLERANCE = 1e-3  # benchmarks/cache_margin.py measures the noise below it and the bugs above it


def logit_error(actual: Any, reference: Any) -> float:
    """The largest difference, in standard deviations of the reference. Infinite on NaN or missing rows."""
    import numpy as np

    if actual.shape != reference.shape or not actual.size:
        return float("inf")
    unmasked = ~(reference < -1e30)  # some models always mask certain tokens
    value = np.abs(actual[unmasked] - reference[unmasked]).max() / reference[unmasked].std()
    return float("inf") if np.isnan(value) else float(value)


def logits_match(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    return len(actual) == len(expected) > 0 and max(map(logit_error, actual, expected)) <= tolerance


def median_row_matches(actual: list[Any], expected: list[Any], tolerance: float) -> bool:
    """Compares the last pass by its median row, since quantization may route a few rows to other experts."""
    if not actual or not len(actual[-1]) == len(expected[-1]) > 0:
        return False
    errors = sorted(map(logit_error, actual[-1], expected[-1]))
    return errors[len(errors) // 2] <= tolerance


def round_error(value: float) -> float | None:
    """Rounds to two significant digits for reports. An infinite error becomes None."""
    return float(f"{value:.2g}") if value < float("inf") else None


def round_error_or_nan(value: float) -> float | str:
    """Like `round_error`, for the findings that store an infinite error as "NaN"."""
    rounded = round_error(value)
    return "NaN" if rounded is None else rounded
