"""Words a cache's fault: where the scores first go wrong, and what the controls showed."""

from typing import Any

from llm_conformance.fixtures.architectures import WINDOW
from llm_conformance.harness.claim import Failure
from llm_conformance.suites.controls import Cache
from llm_conformance.suites.histories import as_steps, plan_of, split
from llm_conformance.suites.measure import error


def show(cache: Cache, failure: Failure) -> tuple[Any, Any]:
    expected = f"e <= {cache.tolerance:g}"
    passes = list(zip(failure.actual, failure.expected, strict=False))
    for actual, reference in passes:
        if actual.shape != reference.shape:
            return expected, f"scores of shape {actual.shape}, not {reference.shape}"
    return expected, f"e = {max(error(*each) for each in passes):.2g}"


def explain_one_pass(cache: Cache, failure: Failure) -> str:
    if failure.raised:
        return (
            f"One pass on a fresh {cache.name} cache fails, though the uncached pass works: {failure.raised}"
        )
    return (
        f"The uncached pass and one pass on a fresh {cache.name} cache give different scores "
        f"({failure.shown[1]}). Nothing is reused yet, so one of the two computes another model."
    )


def explain(cache: Cache, failure: Failure) -> str:
    story = ", ".join(f"{step} {size}" if size else step for step, size in plan_of(failure.input))
    if failure.raised:
        return f"With the {cache.name} cache, {story} fails: {failure.raised}. {_controls(cache)}"
    oracle = "one pass on a fresh cache" if cache.against_itself else "one uncached pass"
    return (
        f"With the {cache.name} cache, {story} gives other scores than {oracle} "
        f"({failure.shown[1]}){_where(cache, failure)}. {_controls(cache)}"
    )


def _where(cache: Cache, failure: Failure) -> str:
    steps = as_steps(failure.input)
    if any(step != "extend" for step, _ in steps):
        return ""
    end = 0
    for (_, chunk), actual, reference in zip(steps, failure.actual, failure.expected, strict=True):
        end += len(chunk)
        for index, (row, right) in enumerate(zip(actual, reference, strict=False)):
            if row.shape == right.shape and error(row, right) > cache.tolerance:
                position = end - len(actual) + index
                at_window = position == WINDOW and not cache.twin.runtime.options.real_weights
                return f", from position {position}" + ", the twin's window" * at_window
    return ""


def _controls(cache: Cache) -> str:
    single = cache.holds(split(1, *[1] * (2 * WINDOW)))
    several = cache.holds(split(2, 2, WINDOW + 1, 3))
    return {
        (True, True): "On other inputs, single steps and several tokens at once are both right.",
        (True, False): "Single steps are right, several tokens at once are not.",
        (False, True): "Several tokens at once are right, single steps are not.",
        (False, False): "Single steps and several tokens at once are both wrong.",
    }[single, several]
