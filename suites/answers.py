"""Compares what two runs generated. An answer holds `tokens`, and a row of `scores` for each."""

from typing import Any

from llm_conformance.harness.claim import Failure
from llm_conformance.suites.measure import error

Answer = dict[str, Any]


def difference(actual: Answer, expected: Answer, tolerance: float) -> int | None:
    """The first step at which two answers part, other than by a tie."""
    import numpy as np

    for step, right in enumerate(map(np.array, expected["scores"])):
        row = actual["scores"][step] if step < len(actual["scores"]) else right * np.nan
        if len(row) and error(np.array(row), right) > tolerance:
            return step
        if actual["tokens"][step : step + 1] != expected["tokens"][step : step + 1]:
            return step if np.ptp(np.sort(right)[-2:]) > 2 * tolerance * right.std() else None
    return None


def same_answers(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    # After a tie, the prompts that hold its completion differ too.
    pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if a.get("prompt") == e.get("prompt")]
    return all(difference(a, e, tolerance) is None for a, e in pairs)


def first_wrong(failure: Failure, tolerance: float) -> tuple[int, int]:
    """Which answer is wrong first, and at which step."""
    return next(
        (index, step)
        for index, (actual, expected) in enumerate(zip(failure.actual, failure.expected, strict=True))
        if actual.get("prompt") == expected.get("prompt")
        and (step := difference(actual, expected, tolerance)) is not None
    )


def show(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    """The first wrong answer and the right one, with the error `e` in place of the scores."""
    import numpy as np

    index, step = first_wrong(failure, tolerance)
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
    import numpy as np

    rows = [np.array(scores[-1], float) for scores in (actual, expected)]
    return error(*(row - np.logaddexp.reduce(row) for row in rows))


def same_next_token(actual: Any, expected: Any, tolerance: float) -> bool:
    return next_token_error(actual, expected) <= tolerance


def show_next_token(failure: Failure) -> tuple[Answer, Answer]:
    import numpy as np

    best = [
        {"likeliest": np.argsort(rows[-1])[:-4:-1].tolist()} for rows in (failure.expected, failure.actual)
    ]
    return best[0], best[1] | {"e": _rounded(next_token_error(failure.actual, failure.expected))}


def _rounded(e: float) -> float | str:
    return float(f"{e:.2g}") if e < float("inf") else "NaN"
