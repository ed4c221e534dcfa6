"""Compares the outputs of two generation runs.

A run returns one output for each prompt. An output has the generated `tokens` and a row of `logits` for each.
A plain forward pass has no tokens, and a row of logits for each prompt position.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from llm_conformance.fixtures.twins.architectures import VOCAB_SIZE
from llm_conformance.harness.api import Failure
from llm_conformance.suites.model.measure import logit_error, round_error_or_nan
from llm_conformance.suites.model.wording import describe_logit_error, pluralize

Output = dict[str, Any]


def outputs_match(actual: list[Output], expected: list[Output], tolerance: float) -> bool:
    """Whether the tokens are equal and the logits are within the tolerance."""
    shapes = [[(out["tokens"], len(out["logits"])) for out in run] for run in (actual, expected)]
    if shapes[0] != shapes[1] or not actual or not all(len(out["logits"]) for out in actual):
        return False
    rows = ([np.array(row) for out in run for row in out["logits"]] for run in (actual, expected))
    # A runtime may report no logits for a generated token, for example one from a draft model.
    pairs = [(a, e) for a, e in zip(*rows, strict=True) if len(a) or not actual[0]["tokens"]]
    return all(logit_error(a, e) <= tolerance for a, e in pairs)


def outputs_or_passes_differ(actual: list[Output], expected: list[Output], tolerance: float) -> bool:
    passes = [[out.get("passes") for out in run] for run in (actual, expected)]
    return len(actual) > 0 and (passes[0] != passes[1] or not outputs_match(actual, expected, tolerance))


def error_against_uncached(actual: list[Output], expected: Output) -> float:
    """Compares each logit's gap to the top one, as a runtime may return logprobs or only the top few."""
    if len(actual) != 1:
        return float("nan")
    tokens, rows, worst = actual[0]["tokens"], actual[0]["logits"], 0.0
    if not tokens and len(rows) == len(expected["prompt"]):  # a forward pass generates nothing
        rows = rows[-1:]
    elif not len(tokens) == len(rows) == len(expected["tokens"]):
        return float("nan")
    for step, (row, reference) in enumerate(zip(rows, map(np.array, expected["logits"]), strict=False)):
        if not len(row):
            return float("nan")
        gaps = np.sort(np.max(row) - np.array(row))
        true_gaps = np.sort(reference.max() - reference[reference > -1e30])
        gap_error = np.abs(gaps[: len(true_gaps)] - true_gaps[: len(gaps)]).max()
        best_allowed = np.delete(reference, actual[0].get("barred", [])).max()
        chosen_gap = best_allowed - reference[tokens[step]] if tokens else 0
        worst = np.max([worst, gap_error / true_gaps.std(), chosen_gap / true_gaps.std()])
        if tokens[step : step + 1] != expected["tokens"][step : step + 1]:  # the runs diverge at a tie
            break
    return float(worst)


def matches_uncached_greedy(actual: list[Output], expected: Output, tolerance: float) -> bool:
    return error_against_uncached(actual, expected) <= 2 * tolerance  # a gap involves two logits


def report_uncached_mismatch(failure: Failure, tolerance: float) -> tuple[Output, Output]:
    size = round_error_or_nan(error_against_uncached(failure.actual, failure.expected))
    expected = {"tokens": failure.expected["tokens"], "e": f"<= {2 * tolerance:g}"}
    return expected, {"tokens": [token for output in failure.actual for token in output["tokens"]], "e": size}


def diverges_only_at_ties(actual: list[Output], expected: list[Output], tolerance: float) -> bool:
    """Whether two runs differ only after a step at which each chose one of the tied top tokens."""
    return (
        len(actual) == len(expected)
        and [output["tokens"] for output in actual] != [output["tokens"] for output in expected]
        and not any(_find_wrong_outputs(actual, expected, tolerance))
    )


def _find_wrong_outputs(
    actual: list[Output], expected: list[Output], tolerance: float
) -> Iterator[tuple[int, int]]:
    """Yields (output index, step) wherever the runs diverge for a reason other than a tie."""
    for index, (output, reference) in enumerate(zip(actual, expected, strict=True)):
        # After a tie, later prompts that contain that completion differ too, and cannot be compared.
        comparable = output.get("prompt") == reference.get("prompt")
        if comparable and (step := first_wrong_step(output, reference, tolerance)) is not None:
            yield index, step


def first_wrong_step(actual: Output, expected: Output, tolerance: float) -> int | None:
    """Returns None if the outputs match, or if they diverge at a tie."""
    same_lengths = _have_same_lengths(actual, expected)
    for step, (row, reference) in enumerate(zip_longest(actual["logits"], expected["logits"])):
        if row is None or reference is None:
            return step
        if len(row) and logit_error(np.array(row), np.array(reference)) > tolerance:
            return step
        if (chosen := actual["tokens"][step : step + 1]) != expected["tokens"][step : step + 1]:
            tied = same_lengths and _ties_with_top_token(np.array(reference), chosen[0], tolerance)
            return None if tied else step
    return None if same_lengths else len(expected["tokens"])


def _have_same_lengths(actual: Output, expected: Output) -> bool:
    return all(len(actual[key]) == len(expected[key]) for key in ("tokens", "logits"))


def _ties_with_top_token(row: Any, token: int, tolerance: float) -> bool:
    ranked = np.sort(row[row > -1e30])
    # A row with only the top few logits is not indexed by id, so assume that the token came second.
    token_logit = row[token] if len(row) >= VOCAB_SIZE and token < len(row) else ranked[-2]
    return bool(ranked[-1] - min(token_logit, ranked[-2]) <= 2 * tolerance * ranked.std())


def report_output_mismatch(failure: Failure, tolerance: float) -> tuple[Output, Output]:
    """The expected and actual values to store for the first wrong output, without its logits.

    The stored keys: `answers` is the number of outputs, `answer` the index of the first wrong one, `e` its
    logit error, `wrong` the indices of all wrong outputs, and `worst` their largest logit error.
    """
    if not len(failure.actual) == len(failure.expected) > 0:
        missing = {"answers": len(failure.actual), "answer": 0, "step": 0, "e": "NaN"}
        return {"answers": len(failure.expected)}, missing
    wrong_steps = dict(_find_wrong_outputs(failure.actual, failure.expected, tolerance)) or {0: 0}
    errors = {
        index: _error_at_step(failure.actual[index], failure.expected[index], step)
        for index, step in wrong_steps.items()
    }
    first = next(iter(wrong_steps))
    expected, actual = (
        {key: output[key] for key in ("prompt", "tokens") if output.get(key)}
        for output in (failure.expected[first], failure.actual[first])
    )
    expected["e"] = f"<= {tolerance:g}"
    actual |= {"answer": first, "step": wrong_steps[first]}
    if errors[first]:
        actual["e"] = round_error_or_nan(errors[first])
    if len(wrong_steps) > 1:
        actual |= {"wrong": list(wrong_steps), "worst": round_error_or_nan(max(errors.values()))}
    if "reused" in failure.actual[first]:
        actual["reused"] = failure.actual[first]["reused"]
    return expected, actual


def _error_at_step(actual: Output, expected: Output, step: int) -> float:
    """Infinite if tokens or rows are missing, and 0 if the runtime reports no logits for that token."""
    if not _have_same_lengths(actual, expected) or not len(actual["logits"]):
        return float("inf")
    row, reference = (np.array(output["logits"][step]) for output in (actual, expected))
    return logit_error(row, reference) if len(row) or not actual["tokens"] else 0.0


def describe_output_mismatch(failure: Failure, tolerance: float, other_run: str) -> str:
    """Says what `report_output_mismatch` found, as a predicate whose subject is the runtime's call."""
    expected, actual = failure.reported_values
    if "answers" in actual:
        return f"returns {pluralize(actual['answers'], 'output')} instead of {expected['answers']}"
    tokens, expected_tokens = actual.get("tokens", []), expected.get("tokens", [])
    size = actual.get("e", 0)
    if size == "NaN":
        wrong_logits = len(tokens) == len(expected_tokens)
    else:
        wrong_logits = size > tolerance or tokens == expected_tokens
    if wrong_logits:
        return f"gives different logits than {other_run} ({describe_logit_error(size)})"
    return f"generates the ids {tokens}, but {other_run} generates {expected_tokens}"


def next_token_error(actual: Any, expected: Any) -> float:
    """The logit error of the last row. Either side may hold logits or log probabilities."""
    if not (len(actual) and len(expected)):
        return float("inf")
    rows = [np.array(logits[-1], float) for logits in (actual, expected)]
    return logit_error(*(row - np.logaddexp.reduce(row) for row in rows))


def next_token_logits_match(actual: Any, expected: Any, tolerance: float) -> bool:
    return next_token_error(actual, expected) <= tolerance


def report_next_token_mismatch(failure: Failure) -> tuple[Output, Output]:
    """The three most likely ids of each side, and the logit error under the key `e`."""
    expected, actual = (
        {"likeliest": np.argsort(rows[-1])[:-4:-1].tolist() if len(rows) else []}
        for rows in (failure.expected, failure.actual)
    )
    return expected, actual | {"e": round_error_or_nan(next_token_error(failure.actual, failure.expected))}
