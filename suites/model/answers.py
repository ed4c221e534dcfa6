"""Compares what two runs generated. An answer holds `tokens`, and a row of `logits` for each."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from llm_conformance.fixtures.twins.architectures import VOCABULARY
from llm_conformance.harness.api import Failure
from llm_conformance.suites.model.measure import error, rounded

Answer = dict[str, Any]


def same_answers(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    """Strict, and short enough for a repro script. `is_tie` tells whether a difference is a fault."""
    shapes = [[(each["tokens"], len(each["logits"])) for each in run] for run in (actual, expected)]
    if shapes[0] != shapes[1] or not actual or not all(len(each["logits"]) for each in actual):
        return False
    rows = ([np.array(row) for each in run for row in each["logits"]] for run in (actual, expected))
    # A runtime may report no logits for a token that it generated, as for one that it drafted.
    pairs = [(a, e) for a, e in zip(*rows, strict=True) if len(a) or not actual[0]["tokens"]]
    return all(error(a, e) <= tolerance for a, e in pairs)


def differ(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    passes = [[each.get("passes") for each in run] for run in (actual, expected)]
    return len(actual) > 0 and (passes[0] != passes[1] or not same_answers(actual, expected, tolerance))


def recomputed_error(actual: list[Answer], expected: Answer) -> float:
    """By each logit's gap to the best, since a runtime may give log probabilities, or only the top few."""
    if len(actual) != 1:
        return float("nan")
    tokens, rows, worst = actual[0]["tokens"], actual[0]["logits"], 0.0
    if not tokens and len(rows) == len(expected["prompt"]):  # a forward pass generates nothing
        rows = rows[-1:]
    elif not len(tokens) == len(rows) == len(expected["tokens"]):
        return float("nan")
    for step, (row, right) in enumerate(zip(rows, map(np.array, expected["logits"]), strict=False)):
        if not len(row):
            return float("nan")
        gaps, wanted = np.sort(np.max(row) - np.array(row)), np.sort(right.max() - right[right > -1e30])
        size, chosen = min(len(gaps), len(wanted)), right.max() - right[tokens[step]] if tokens else 0
        worst = np.max(
            [worst, np.abs(gaps[:size] - wanted[:size]).max() / wanted.std(), chosen / wanted.std()]
        )
        if tokens[step : step + 1] != expected["tokens"][step : step + 1]:  # at a tie
            break
    return float(worst)


def as_recomputed(actual: list[Answer], expected: Answer, tolerance: float) -> bool:
    return recomputed_error(actual, expected) <= 2 * tolerance  # a gap is between two logits


def show_recomputed(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    e = shown_error(recomputed_error(failure.actual, failure.expected))
    right = {"tokens": failure.expected["tokens"], "e": f"<= {2 * tolerance:g}"}
    return right, {"tokens": [token for each in failure.actual for token in each["tokens"]], "e": e}


def is_tie(actual: list[Answer], expected: list[Answer], tolerance: float) -> bool:
    """Whether two runs differ only after a step at which both chose one of the equally likely best tokens."""
    return (
        len(actual) == len(expected)
        and [each["tokens"] for each in actual] != [each["tokens"] for each in expected]
        and not any(_wrong(actual, expected, tolerance))
    )


def _wrong(actual: list[Answer], expected: list[Answer], tolerance: float) -> Iterator[tuple[int, int]]:
    """Each answer in which two runs part other than by a tie, and the step at which they do."""
    for index, (got, right) in enumerate(zip(actual, expected, strict=True)):
        # After a tie, the prompts that hold its completion differ too.
        comparable = got.get("prompt") == right.get("prompt")
        if comparable and (step := wrong_step(got, right, tolerance)) is not None:
            yield index, step


def wrong_step(actual: Answer, expected: Answer, tolerance: float) -> int | None:
    counts = [(len(each["tokens"]), len(each["logits"])) for each in (actual, expected)]
    for step, (row, right) in enumerate(zip_longest(actual["logits"], expected["logits"])):
        if row is None or right is None or (len(row) and error(np.array(row), np.array(right)) > tolerance):
            return step
        if (chosen := actual["tokens"][step : step + 1]) != expected["tokens"][step : step + 1]:
            return None if counts[0] == counts[1] and _are_tied(np.array(right), chosen, tolerance) else step
    return None if counts[0] == counts[1] else len(expected["tokens"])


def _are_tied(row: Any, chosen: list[int], tolerance: float) -> bool:
    """A row of only the top few logits is not indexed by id, so there the second best stands for `chosen`."""
    live = np.sort(row[row > -1e30])
    other = row[chosen[0]] if len(row) >= VOCABULARY and chosen[0] < len(row) else live[-2]
    return bool(live[-1] - min(other, live[-2]) <= 2 * tolerance * live.std())


def show(failure: Failure, tolerance: float) -> tuple[Answer, Answer]:
    """The first wrong answer and the right one, with the error `e` in place of the logits."""
    if not len(failure.actual) == len(failure.expected) > 0:
        missing = {"answers": len(failure.actual), "answer": 0, "step": 0, "e": "NaN"}
        return {"answers": len(failure.expected)}, missing
    wrong = dict(_wrong(failure.actual, failure.expected, tolerance)) or {0: 0}
    index, step = next(iter(wrong.items()))
    expected, actual = failure.expected[index], failure.actual[index]
    errors = {at: _error_at(failure.actual[at], failure.expected[at], wrong[at]) for at in wrong}
    shown = [
        {key: answer[key] for key in ("prompt", "tokens") if answer.get(key)} for answer in (expected, actual)
    ]
    shown[0]["e"] = f"<= {tolerance:g}"
    shown[1] |= {"answer": index, "step": step}
    if errors[index]:
        shown[1]["e"] = shown_error(errors[index])
    if len(wrong) > 1:
        shown[1] |= {"wrong": list(wrong), "worst": shown_error(max(errors.values()))}
    if "reused" in actual:
        shown[1]["reused"] = actual["reused"]
    return shown[0], shown[1]


def _error_at(actual: Answer, expected: Answer, step: int) -> float:
    """Infinite where tokens or rows are missing, and 0 where the runtime reports no logits for the token."""
    if any(len(actual[key]) != len(expected[key]) for key in ("tokens", "logits")) or not len(
        actual["logits"]
    ):
        return float("inf")
    row, right = (np.array(each["logits"][step]) for each in (actual, expected))
    return error(row, right) if len(row) or not actual["tokens"] else 0.0


def next_token_error(actual: Any, expected: Any) -> float:
    """The error in the last row of each, be they logits or log probabilities."""
    if not (len(actual) and len(expected)):
        return float("inf")
    rows = [np.array(each[-1], float) for each in (actual, expected)]
    return error(*(row - np.logaddexp.reduce(row) for row in rows))


def same_next_token(actual: Any, expected: Any, tolerance: float) -> bool:
    return next_token_error(actual, expected) <= tolerance


def show_next_token(failure: Failure) -> tuple[Answer, Answer]:
    expected, actual = (
        {"likeliest": np.argsort(rows[-1])[:-4:-1].tolist() if len(rows) else []}
        for rows in (failure.expected, failure.actual)
    )
    return expected, actual | {"e": shown_error(next_token_error(failure.actual, failure.expected))}


def shown_error(e: float) -> float | str:
    return "NaN" if (size := rounded(e)) is None else size
