"""Compares what two runs generated. An answer holds `tokens`, and a row of `scores` for each."""

from typing import Any

import numpy as np

from llm_conformance.harness.claim import Failure
from llm_conformance.suites.measure import error

Answer = dict[str, Any]


def same_answers(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    """Strict, and short enough for a repro script. `first_wrong` then excuses ties."""
    rows = zip(*([row for each in run for row in each["scores"]] for run in (actual, expected)), strict=False)
    close = (np.allclose(a, e, 0, tolerance * np.std(e, where=np.abs(e) < 1e30)) for a, e in rows if len(a))
    return [each["tokens"] for each in actual] == [each["tokens"] for each in expected] and all(close)


def first_wrong(failure: Failure, tolerance: float) -> tuple[int, int] | None:
    """The first answer and step at which two runs part, other than by a tie."""
    for index, (actual, expected) in enumerate(zip(failure.actual, failure.expected, strict=True)):
        # After a tie, the prompts that hold its completion differ too.
        comparable = actual.get("prompt") == expected.get("prompt")
        if comparable and (step := wrong_step(actual, expected, tolerance)) is not None:
            return index, step
    return None


def wrong_step(actual: Answer, expected: Answer, tolerance: float) -> int | None:
    for step, right in enumerate(map(np.array, expected["scores"])):
        if step == len(actual["scores"]):
            return step
        if len(row := actual["scores"][step]) and error(np.array(row), right) > tolerance:
            return step
        if actual["tokens"][step : step + 1] != expected["tokens"][step : step + 1]:
            live = np.sort(right[right > -1e30])
            return step if live[-1] - live[-2] > 2 * tolerance * live.std() else None
    return len(expected["tokens"]) if actual["tokens"] != expected["tokens"] else None


def show(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    """The first wrong answer and the right one, with the error `e` in place of the scores."""
    index, step = first_wrong(failure, tolerance) or (0, 0)
    expected, actual = failure.expected[index], failure.actual[index]
    shown = [
        {key: answer[key] for key in ("prompt", "tokens") if answer.get(key)} for answer in (expected, actual)
    ]
    shown[0]["e"] = f"<= {tolerance:g}"
    shown[1] |= {"answer": index, "step": step}
    if step < len(actual["scores"]) and len(row := actual["scores"][step]):
        shown[1]["e"] = _rounded(error(np.array(row), np.array(expected["scores"][step])))
    if "reused" in actual:
        shown[1]["reused"] = actual["reused"]
    return shown[0], shown[1]


def next_token_error(actual: Any, expected: Any) -> float:
    """The error in the last row of each, be they logits or log probabilities."""
    rows = [np.array(scores[-1], float) for scores in (actual, expected)]
    return error(*(row - np.logaddexp.reduce(row) for row in rows))


def same_next_token(actual: Any, expected: Any, tolerance: float) -> bool:
    return next_token_error(actual, expected) <= tolerance


def show_next_token(failure: Failure) -> tuple[Answer, Answer]:
    best = [
        {"likeliest": np.argsort(rows[-1])[:-4:-1].tolist()} for rows in (failure.expected, failure.actual)
    ]
    return best[0], best[1] | {"e": _rounded(next_token_error(failure.actual, failure.expected))}


def _rounded(e: float) -> float | str:
    return float(f"{e:.2g}") if e < float("inf") else "NaN"
