"""Words a cache's fault: where the logits first go wrong, and what the controls showed."""

from collections.abc import Iterator
from itertools import accumulate, zip_longest
from math import inf
from typing import Any

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Failure
from llm_conformance.suites.model.controls import Cache
from llm_conformance.suites.model.histories import plan_of, split
from llm_conformance.suites.model.measure import error, rounded

TOLD = {
    "extend": "feeding {}",
    "trim": "trimming {} off",
    "reset": "resetting it",
    "save": "saving it",
    "load": "restoring what was saved",
    "fork": "copying it",
    "switch": "going on with the other copy",
}


def show(cache: Cache, failure: Failure) -> tuple[Any, Any]:
    """The error of each row that came back, in the order in which its token was fed. NaN shows as null."""
    return show_errors(cache, "error_by_position", [e for _, e in _errors(failure)])


def show_errors(cache: Cache, key: str, errors: list[float]) -> tuple[Any, Any]:
    worst = rounded(max(errors, default=inf))
    return {"error_at_most": cache.tolerance}, {"error": worst, key: list(map(rounded, errors))}


def _errors(failure: Failure) -> Iterator[tuple[int, float]]:
    """For each row of logits: how many tokens were fed before its own, and its error."""
    fed = accumulate(size for step, size in plan_of(failure.input) if step == "extend")
    for end, actual, reference in zip_longest(fed, failure.actual, failure.expected):
        if actual is None or reference is None or actual.shape != reference.shape:
            yield (end or 0) - 1, inf
            continue
        for index, (row, right) in enumerate(zip(actual, reference, strict=True), start=end - len(actual)):
            yield index, error(row, right)


def size_of(failure: Failure) -> str:
    worst = failure.shown[1]["error"]
    return "NaN, or rows missing" if worst is None else f"e = {worst:g}"


def explain_one_pass(cache: Cache, failure: Failure) -> str:
    if failure.raised:
        return (
            f"One pass on a fresh {cache.name} cache fails, though the uncached pass works: {failure.raised}"
        )
    return (
        f"The uncached pass and one pass on a fresh {cache.name} cache give different logits "
        f"({size_of(failure)}). Nothing is reused yet, so one of the two computes another model."
    )


def explain_not_causal(failure: Failure) -> str:
    first, *rest = map(len, failure.input)
    return (
        f"With no cache at all, the logits of the first {first} token(s) change when {sum(rest)} more follow "
        f"({size_of(failure)}). A decoder must not see ahead: "
        "it would be trained and scored on its own answer."
    )


def explain(cache: Cache, failure: Failure) -> str:
    story = ", then ".join(
        TOLD[step].format(f"{size} token{'s' * (size != 1)}") for step, size in plan_of(failure.input)
    )
    if failure.raised:
        raised = str(failure.raised).rstrip(".")
        return f"With the {cache.name} cache, {story} fails: {raised}. {_controls(cache)}"
    oracle = "one pass on a fresh cache" if cache.against_itself else "one uncached pass"
    return (
        f"With the {cache.name} cache, {story} gives other logits than {oracle} "
        f"({size_of(failure)}){_where(cache, failure)}. {_controls(cache)}"
    )


def _where(cache: Cache, failure: Failure) -> str:
    if any(step != "extend" for step, _ in plan_of(failure.input)):
        return ""
    position = next((index for index, e in _errors(failure) if not e <= cache.tolerance), 0)
    at_window = position == WINDOW and not cache.twin.runtime.options.real_weights
    return f", from position {position}" + ", the size of a twin's windows" * at_window


def _controls(cache: Cache) -> str:
    single = cache.holds(split(1, *[1] * (2 * WINDOW)))
    several = cache.holds(split(2, 2, WINDOW + 1, 3))
    return {
        (True, True): "On other inputs, single steps and several tokens at once are both right.",
        (True, False): "Single steps are right, several tokens at once are not.",
        (False, True): "Several tokens at once are right, single steps are not.",
        (False, False): "Single steps and several tokens at once are both wrong.",
    }[single, several]
