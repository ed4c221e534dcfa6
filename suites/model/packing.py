"""Runs samples packed and alone, and compares them. Workers and repro scripts run this code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llm_conformance.suites.model.measure import logits_match


def each_alone(loaded: Any, samples: list[list[int]], uncached: Callable[..., Any]) -> list[Any]:
    return [uncached(loaded, sample) for sample in samples]


def packed_or_refused(loaded: Any, samples: list[list[int]], packed: Callable[..., Any]) -> Any:
    """A refusal is an error about the arguments. Any other exception is a fault."""
    try:
        return packed(loaded, samples)
    except (ValueError, NotImplementedError):
        return "refused"
    except TypeError as error:
        if "unexpected keyword argument" in str(error):
            return "refused"
        raise


def matches_or_is_refused(actual: Any, expected: list[Any], tolerance: float) -> bool:
    return isinstance(actual, str) or logits_match(actual, expected, tolerance)
