"""When two findings are the same fault."""

import math
from typing import Any


def size_of(actual: Any) -> float:
    """The error of wrong logits, or a measured ratio. NaN and missing rows are infinite, and the rest 0."""
    size = actual
    if isinstance(actual, dict):
        size = actual.get("error", actual.get("worst", actual.get("e", 0)))
        if size in (None, "NaN"):
            return math.inf
    return size if isinstance(size, float) else 0.0
