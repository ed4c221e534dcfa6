"""Measures how far a model's predictions are from its source's. Repro scripts run this code.

Each side has one step for each token of the source's answer: the most likely ids with their log
probabilities.
"""

from __future__ import annotations

import math
from typing import Any

from llm_conformance.suites.shared.server.predictions import step_gap

MODEL_TOKENS_IN_GAP, SOURCE_TOKENS_IN_GAP = 5, 20  # as for a server and its reference


def kl_divergence(actual: list[Any], expected: list[Any]) -> float:
    """Of the model from the source. The ids that the source does not list count as one."""
    model, floor = dict(actual), actual[-1][1]
    pairs = [(math.exp(value), math.exp(model.get(id, floor))) for id, value in expected]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    return max(0.0, sum(p * math.log(p / max(q, 1e-12)) for p, q in pairs if p > 1e-6))


def divergence(actual: list[Any], expected: list[Any]) -> dict[str, float]:
    """The means over the steps. Missing or non-finite predictions are infinitely far."""
    is_complete = len(actual) == len(expected) and all(actual)
    if not (
        is_complete
        and all(isinstance(value, float) and math.isfinite(value) for step in actual for _, value in step[:1])
    ):
        return {"gap": math.inf, "kl": math.inf, "agreement": 0.0}
    totals = {"gap": 0.0, "kl": 0.0, "agreement": 0.0}
    for index, step in enumerate(actual):
        model, source = (
            {str(id): value for id, value in pairs}
            for pairs in (step[:MODEL_TOKENS_IN_GAP], expected[index][:SOURCE_TOKENS_IN_GAP])
        )
        totals["gap"] += step_gap(model, source)
        totals["kl"] += kl_divergence(step, expected[index])
        totals["agreement"] += step[0][0] == expected[index][0][0]
    return {name: total / len(actual) for name, total in totals.items()}


def is_close(actual: list[Any], expected: dict[str, Any]) -> bool:
    """A prompt has an `allowed_gap` only if the mean gap of its group is too large."""
    return divergence(actual, expected["steps"])["gap"] <= expected.get("allowed_gap", math.inf)


def format_divergence(actual: list[Any], expected: dict[str, Any]) -> str:
    return (
        f"expected: the ids {[step[0][0] for step in expected['steps']]}, and a gap of at most "
        f"{expected.get('allowed_gap')}\nactual:   {[step[0][0] for step in actual if step]}, with "
        f"{divergence(actual, expected['steps'])}"
    )
