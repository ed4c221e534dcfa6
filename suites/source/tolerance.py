"""Whether a tensor is its source's within its precision. Repro scripts run this code."""

from __future__ import annotations

from typing import Any

WORST_ROW_FACTOR = 3
MAX_DISTANCE_FOR_ROW_CHECK = 0.25  # with fewer than 4 bits, a single row may be almost all noise
SCALE_TOLERANCE = 0.1


def update_is_applied(actual: dict[str, Any]) -> bool:
    """Rounding errors are unrelated to a LoRA's update, so even a small one can be measured."""
    return (
        "applied" not in actual or abs(actual["applied"] - 1) <= SCALE_TOLERANCE + 6 * actual["applied_noise"]
    )


def is_within_precision(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    if "distance" not in actual:
        return False
    allowed = expected["distance"]
    rows_fit = allowed > MAX_DISTANCE_FOR_ROW_CHECK or actual["row_distance"] <= WORST_ROW_FACTOR * allowed
    return actual["distance"] <= allowed and rows_fit and update_is_applied(actual)
