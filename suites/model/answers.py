"""Compares what two runs generated. An answer holds `tokens`, and a row of `logits` for each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from llm_conformance.harness.api import Failure
from llm_conformance.suites.model.measure import error

Answer = dict[str, Any]


def logits_of(answer: Answer) -> Any:
    return answer["logits" if "logits" in answer else "scores"]  # its released name


def same_answers(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    """Strict, and short enough for a repro script. `first_wrong` then excuses ties."""
    rows = zip(
        *([row for each in run for row in logits_of(each)] for run in (actual, expected)), strict=False
    )
    close = (np.allclose(a, e, 0, tolerance * np.std(e, where=np.abs(e) < 1e30)) for a, e in rows if len(a))
    return [each["tokens"] for each in actual] == [each["tokens"] for each in expected] and all(close)


def differ(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    return actual[0].get("passes") != expected[0].get("passes") or not same_answers(
        actual, expected, tolerance
    )


def recomputed_error(actual: list[Answer], expected: Answer) -> float:
    """By each logit's gap to the best, since a runtime may give log probabilities, or only the top few."""
    tokens, worst = actual[0]["tokens"], 0.0
    rows = logits_of(actual[0]) if tokens else logits_of(actual[0])[-1:]  # a forward pass generates nothing
    for step, (row, right) in enumerate(zip(rows, map(np.array, logits_of(expected)), strict=False)):
        gaps, wanted = np.sort(np.max(row) - np.array(row)), np.sort(right.max() - right[right > -1e30])
        size, chosen = min(len(gaps), len(wanted)), right.max() - right[tokens[step]] if tokens else 0
        worst = np.max(
            [worst, np.abs(gaps[:size] - wanted[:size]).max() / wanted.std(), chosen / wanted.std()]
        )
        if tokens[step : step + 1] != expected["tokens"][step : step + 1]:  # at a tie
            break
    return float(worst) if len(rows) and len(tokens) in (0, len(expected["tokens"])) else float("nan")


def as_recomputed(actual: list[Answer], expected: Answer, tolerance: float) -> bool:
    return recomputed_error(actual, expected) <= 2 * tolerance  # a gap is between two logits


def show_recomputed(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    e = _rounded(recomputed_error(failure.actual, failure.expected))
    right = {"tokens": failure.expected["tokens"], "e": f"<= {2 * tolerance:g}"}
    return right, {"tokens": failure.actual[0]["tokens"], "e": e}


def first_wrong(failure: Failure, tolerance: float) -> tuple[int, int] | None:
    return next(_wrong(failure, tolerance), None)


def _wrong(failure: Failure, tolerance: float) -> Iterator[tuple[int, int]]:
    """Each answer in which two runs part other than by a tie, and the step at which they do."""
    if len(failure.actual) != len(failure.expected):
        yield 0, 0
        return
    for index, (actual, expected) in enumerate(zip(failure.actual, failure.expected, strict=True)):
        # After a tie, the prompts that hold its completion differ too.
        comparable = actual.get("prompt") == expected.get("prompt")
        if comparable and (step := wrong_step(actual, expected, tolerance)) is not None:
            yield index, step


def wrong_step(actual: Answer, expected: Answer, tolerance: float) -> int | None:
    for step, right in enumerate(map(np.array, logits_of(expected))):
        if step == len(logits_of(actual)):
            return step
        if len(row := logits_of(actual)[step]) and error(np.array(row), right) > tolerance:
            return step
        if actual["tokens"][step : step + 1] != expected["tokens"][step : step + 1]:
            live = np.sort(right[right > -1e30])
            return step if live[-1] - live[-2] > 2 * tolerance * live.std() else None
    return len(expected["tokens"]) if actual["tokens"] != expected["tokens"] else None


def show(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    """The first wrong answer and the right one, with the error `e` in place of the logits."""
    if len(failure.actual) != len(failure.expected):
        return {"answers": len(failure.expected)}, {
            "answers": len(failure.actual),
            "answer": 0,
            "step": 0,
            "e": "NaN",
        }
    wrong = dict(_wrong(failure, tolerance)) or {0: 0}
    index, step = next(iter(wrong.items()))
    expected, actual = failure.expected[index], failure.actual[index]
    errors = {each: _error_at(failure, each, at) for each, at in wrong.items()}
    shown = [
        {key: answer[key] for key in ("prompt", "tokens") if answer.get(key)} for answer in (expected, actual)
    ]
    shown[0]["e"] = f"<= {tolerance:g}"
    shown[1] |= {"answer": index, "step": step}
    if errors[index]:
        shown[1]["e"] = _rounded(errors[index])
    if len(wrong) > 1:
        shown[1] |= {"wrong": list(wrong), "worst": _rounded(max(errors.values()))}
    if "reused" in actual:
        shown[1]["reused"] = actual["reused"]
    return shown[0], shown[1]


def _error_at(failure: Failure, index: int, step: int) -> float:
    """0 where the runtime reports no logits."""
    rows = [logits_of(run[index])[step : step + 1] for run in (failure.actual, failure.expected)]
    return (
        error(*(np.array(each[0]) for each in rows))
        if all(len(each) and len(each[0]) for each in rows)
        else 0.0
    )


def next_token_error(actual: Any, expected: Any) -> float:
    """The error in the last row of each, be they logits or log probabilities."""
    rows = [np.array(each[-1], float) for each in (actual, expected)]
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
