"""The geometry of a cache fault's plot: error by position, on a logarithmic scale."""

import math
from dataclasses import dataclass
from typing import Any

from llm_conformance.reports.results import Finding

LEFT, WIDTH, TOP, HEIGHT = 46, 560, 8, 128  # of the area inside the axes
LOWEST, HIGHEST = -7, 1  # powers of ten: float32's noise is near the first, an unrelated row near the last


@dataclass(frozen=True)
class Bar:
    position: int
    x: float
    y: float
    error: float
    over: bool
    labelled: bool


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    bar_width: float
    ticks: list[tuple[float, str]]
    tolerance: float | None
    tolerance_y: float
    left: int = LEFT
    right: int = LEFT + WIDTH
    bottom: int = TOP + HEIGHT


def plot_of(finding: Finding) -> Plot | None:
    listed = finding.actual.get("error_by_position") if isinstance(finding.actual, dict) else None
    if not listed or not isinstance(listed, list):
        return None
    tolerance = _tolerance(finding.expected)
    step, every = WIDTH / max(len(listed), 16), math.ceil(len(listed) / 16)
    errors = list(map(_number, listed))
    bars = [
        Bar(
            at,
            round(LEFT + step * (at + 0.5), 1),
            _y(error),
            error,
            error > (tolerance or 0),
            at % every == 0,
        )
        for at, error in enumerate(errors)
    ]
    ticks = [(_y(10.0**power), f"1e{power}" if power else "1") for power in range(LOWEST + 1, HIGHEST, 2)]
    return Plot(bars, round(0.7 * step, 2), ticks, tolerance, _y(tolerance or 0))


def _tolerance(expected: Any) -> float | None:
    value = expected.get("error_at_most") if isinstance(expected, dict) else None
    return value if isinstance(value, int | float) else None


def _number(value: Any) -> float:
    """Whatever is not a finite number is as wrong as can be."""
    return abs(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.inf


def _y(error: float) -> float:
    power = min(math.log10(max(error, 10.0**LOWEST)), HIGHEST)
    return round(TOP + (HEIGHT - 1) * (HIGHEST - power) / (HIGHEST - LOWEST), 1)
