"""A cache that is never hit is right, and of no use."""

from functools import partial

from llm_conformance.adapters.errors import DeclaredAbsent
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Loaded, NotJudged, Status, rule
from llm_conformance.suites.model import requests
from llm_conformance.suites.model.classes import without_refused
from llm_conformance.suites.model.controls import Cache, default_cache
from llm_conformance.suites.model.generation_controls import called
from llm_conformance.suites.model.histories import split
from llm_conformance.suites.model.recompute import counts_reused
from llm_conformance.suites.shared.relations import each_at_least


@rule("cache.hit", {"reused tokens": "session"})
def test_hit(twin: Loaded, model: Model, check: Check) -> None:
    """A repeated prompt, a growing conversation and an edited last turn reuse the cache, under any request
    option. Tokens are counted, and nothing is timed. To recompute is a `warn` where the runtime documents it.
    """
    cache = default_cache(twin, model, Twin.reuse, "reuses no prefix of its own accord")
    if cache.blocks_generation(check):
        return
    goes_back = _goes_back(cache, check)
    for operation in cache.twin.operations(Twin.reuse):
        traits = operation.traits
        documented = "" if goes_back else traits["recomputes"]
        check.that(
            "reused tokens",
            operation.then(counts_reused),
            partial(_reusable, goes_back),
            *requests.conversations({"options": dict(traits["options"]), "sampling": traits["sampling"]}),
            relation=each_at_least,
            excuse=partial(_leave_to_reuse, check),
            warn=partial(_is_documented, documented),
            explain=partial(_explain, documented),
        )


def _goes_back(cache: Cache, check: Check) -> bool:
    """Whether it can be trimmed past a window. A server that cannot recomputes the prompt instead."""
    try:
        cache.operation(Twin.cached)(split(3, WINDOW + 1))
    except DeclaredAbsent as absent:
        if absent.capability != "short-prompt-reuse":
            raise
        return False
    return (
        not cache.twin.operations(Twin.history) or without_refused(cache, check, ("trim",)).trims_past_window
    )


def _leave_to_reuse(check: Check, failure: Failure) -> NotJudged | None:
    if not (failure.raised and failure.input["options"] | failure.input["sampling"]):
        return None
    check.blocked_by("cache.reuse", "an option makes requests fail")
    return NotJudged("option-fails", "requests fail under this option, which cache.reuse reports")


def _reusable(goes_back: bool, session: requests.Case) -> list[int]:
    """What each request shares with the one before. The last token of each may have to be run again.

    A cache that cannot go back can still be copied at the end of an earlier prompt.
    """
    lengths, least, copies = requests.prompt_lengths(session), [0], list[int]()
    for index, request in enumerate(session["requests"][1:], start=1):
        held = lengths[index - 1] + session["generate"]
        shared = max(held - request.get("drop", 0), 0) if request.get("after") == index - 1 else 0
        copies = [length for length in [*copies, lengths[index - 1]] if length <= shared]
        most = min(shared, held - 1, lengths[index] - 1)
        least.append(most if goes_back or shared == held else min(most, max(copies, default=1) - 1))
    return [count if count > 1 else 0 for count in least]  # a single token is not worth keeping


def _missed(failure: Failure) -> list[int]:
    return [
        at
        for at, (got, least) in enumerate(zip(failure.actual, failure.expected, strict=False))
        if got < least
    ]


def _is_documented(documented: str, failure: Failure) -> bool:
    if failure.raised or not documented or len(failure.actual) != len(failure.expected):
        return False
    return all(failure.input["requests"][at].get("drop", 0) > 0 for at in _missed(failure))


def _explain(documented: str, failure: Failure) -> str:
    if failure.raised:
        return f"On related requests, {called(failure)} fails: {failure.raised}"
    if len(failure.actual) != len(failure.expected):
        return f"Of {len(failure.expected)} requests, {called(failure)} answers {len(failure.actual)}."
    at = _missed(failure)[0]
    before, length = requests.prompt_lengths(failure.input)[at - 1 : at + 1]
    request, generate = failure.input["requests"][at], failure.input["generate"]
    if not request.get("drop"):
        relation = "goes on from the last one and its completion"
    elif request["drop"] > generate:
        relation = f"is the last one, of {before}, with its end changed"
    else:
        relation = "goes on from the last one, with another answer" if request["add"] else "was just sent"
    why = f" This model's cache cannot go back: {documented}." * (failure.status is Status.WARN)
    return (
        f"Of a prompt of {length} tokens that {relation}, {called(failure)} reuses {failure.actual[at]} "
        f"where it could reuse {failure.expected[at]}, and computes the rest again.{why}"
    )
