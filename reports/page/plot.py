"""The geometry of the bar chart of a cache fault: logit error by position, on a logarithmic scale."""

import math
from dataclasses import dataclass
from typing import Any

from llm_conformance.reports.results import Finding

PLOT_LEFT, PLOT_WIDTH, PLOT_TOP, PLOT_HEIGHT = 46, 560, 8, 128  # the area inside the axes, in SVG units
# The range of the y axis, as powers of ten: from float32's rounding noise to entirely unrelated logits.
MIN_EXPONENT, MAX_EXPONENT = -7, 1
MAX_POSITION_LABELS = 16


@dataclass(frozen=True)
class Bar:
    position: int
    x: float
    y: float
    error: float
    exceeds_tolerance: bool
    has_label: bool


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    bar_width: float
    ticks: list[tuple[float, str]]  # each y coordinate with its label
    tolerance: float | None
    tolerance_y: float
    left: int = PLOT_LEFT
    right: int = PLOT_LEFT + PLOT_WIDTH
    bottom: int = PLOT_TOP + PLOT_HEIGHT


def plot_of(finding: Finding) -> Plot | None:
    errors = finding.actual.get("error_by_position") if isinstance(finding.actual, dict) else None
    if not errors or not isinstance(errors, list):
        return None
    tolerance = _read_tolerance(finding.expected)
    spacing = PLOT_WIDTH / max(len(errors), MAX_POSITION_LABELS)
    label_interval = math.ceil(len(errors) / MAX_POSITION_LABELS)
    bars = [
        Bar(
            position=position,
            x=round(PLOT_LEFT + spacing * (position + 0.5), 1),
            y=_y_coordinate(error),
            error=error,
            exceeds_tolerance=error > (tolerance or 0),
            has_label=position % label_interval == 0,
        )
        for position, error in enumerate(map(_error_magnitude, errors))
    ]
    ticks = [
        (_y_coordinate(10.0**exponent), f"1e{exponent}" if exponent else "1")
        for exponent in range(MIN_EXPONENT + 1, MAX_EXPONENT, 2)
    ]
    return Plot(bars, round(0.7 * spacing, 2), ticks, tolerance, _y_coordinate(tolerance or 0))


def _read_tolerance(expected: Any) -> float | None:
    value = expected.get("error_at_most") if isinstance(expected, dict) else None
    return value if isinstance(value, int | float) else None


def _error_magnitude(value: Any) -> float:
    """NaN, a missing value and anything else that is not a finite number count as an infinite error."""
    return abs(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.inf


def _y_coordinate(error: float) -> float:
    exponent = min(math.log10(max(error, 10.0**MIN_EXPONENT)), MAX_EXPONENT)
    return round(PLOT_TOP + (PLOT_HEIGHT - 1) * (MAX_EXPONENT - exponent) / (MAX_EXPONENT - MIN_EXPONENT), 1)
