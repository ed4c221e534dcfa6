"""A runtime's own generation gives the same text whatever it has seen before, or sees beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twin import MODEL_TYPES, WINDOW
from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.rules import rule
from llm_conformance.harness.sources import Source
from llm_conformance.harness.wire import Raised
from llm_conformance.reports.results import Status
from llm_conformance.suites import answers, requests
from llm_conformance.suites.controls import Cache, cache_classes
from llm_conformance.suites.histories import split
from llm_conformance.suites.measure import TOLERANCE

BROKEN_CACHE = "the cache itself fails cache.prefix for this model"


@rule("cache.reuse")
def test_reuse(twin: Subject, model: Model, check: Check) -> None:
    """The runtime's own prefix reuse gives what a cold run gives, under any generation options, and a
    hit is proved.
    """
    ways, cache = _ways(twin, "reuse", "reuses no prefix of its own accord"), cache_classes(twin, model)[0]
    if _is_broken(cache):
        raise Unsupported(f"{BROKEN_CACHE}, so its reuse cannot be judged")
    for way in ways:
        cold = way.using(cold=True)
        if _has_oracle(way, cold, requests.one_request(), check) and _is_hit(way, check):
            options = _accepted(way, cold, requests.one_request, check)
            sources = requests.sessions({"options": options, "sampling": _sampling(way, cache)}, check.effort)
            _claim(check, "reuse", way, cold, sources, cache, _explain_reuse, _without_options)


@rule("pad.batch")
def test_batch(twin: Subject, model: Model, check: Check) -> None:
    """A padded row gives the scores of the same prompt alone, for any batch size and through every way
    that the runtime prefills.
    """
    ways, cache = _ways(twin, "batch", "takes no batches"), cache_classes(twin, model)[0]
    if broken := _is_broken(cache):
        check.note(f"Only padding was varied, since {BROKEN_CACHE}.")
    for way in ways:
        alone = way.using(alone=True)
        if _has_oracle(way, alone, requests.one_row(), check):
            options = _accepted(way, alone, requests.one_row, check)
            if broken:
                options = {name: options[name] for name in way.trait("pads_only") or () if name in options}
            sources = requests.batches({"options": options}, check.effort)
            _claim(check, "batch", way, alone, sources, cache, _explain_batch)


def _is_broken(cache: Cache) -> bool:
    """Such a fault would come back here under every option, and hide any other."""
    try:
        return not cache.holds(split(3, WINDOW + 1, 1, 1))
    except Unsupported:
        return False


def _ways(twin: Subject, role: str, lack: str) -> list[Route]:
    if ways := twin.ways(role):
        return ways
    raise Unsupported(f"{twin.runtime.adapter.name} {lack}")


def _claim(
    check: Check,
    label: str,
    way: Route,
    oracle: Route,
    sources: list[Source],
    cache: Cache,
    explain: Callable[[Failure], str],
    essence: Callable[[requests.Case], requests.Case] | None = None,
) -> None:
    check.that(
        label,
        way,
        oracle,
        *sources,
        relation=partial(answers.same_answers, tolerance=cache.tolerance),
        show=partial(answers.show, tolerance=cache.tolerance),
        explain=explain,
        grade=partial(_grade, cache),
        essence=essence,
    )


def _without_options(session: requests.Case) -> requests.Case:
    return session | {"options": {}}


def _grade(cache: Cache, failure: Failure) -> Status:
    if not failure.raised and answers.first_wrong(failure, cache.tolerance) is None:
        return Status.PASS
    if not failure.raised and "prompts" in failure.input and not _padding_to_blame(cache, failure):
        return Status.WARN
    # Only shrunk architectures have ties in their gates, or sizes at which they crash. Elsewhere a
    # second opinion under other weights would lose the faults that depend on what is generated.
    return Status.FAIL if cache.model.model_type in MODEL_TYPES else cache.grade(failure)


def _padding_to_blame(cache: Cache, failure: Failure) -> bool:
    """Whether some wrong row is right when alone, as the uncached pass tells."""
    for prompt, padded, alone in zip(failure.input["prompts"], failure.actual, failure.expected, strict=True):
        if (step := answers.wrong_step(padded, alone, cache.tolerance)) is not None:
            if step >= len(alone["tokens"]):  # nothing was generated here
                return True
            right = cache.twin.way("uncached")(prompt + alone["tokens"][:step])
            if isinstance(right, Raised) or answers.same_next_token(
                [alone["scores"][step]], right, cache.tolerance
            ):
                return True
    return False


def _refused(way: Route, outcome: Any) -> bool:
    return isinstance(outcome, Raised) and (
        outcome.type in ("ValueError", "NotImplementedError")
        or outcome.message in (way.trait("refusals") or ())
    )


def _has_oracle(way: Route, oracle: Route, plainest: requests.Case, check: Check) -> bool:
    """Whether this way takes the model at all: one prompt, with nothing reused and nothing padded."""
    try:
        outcome = oracle(plainest)
        if not isinstance(outcome, Raised) and not _refused(way, outcome := way(plainest)):
            return True
    except Unsupported as reason:
        outcome = reason
    check.skip(f"{way.name} does not run this model even on one prompt: {outcome}")
    return False


def _is_hit(way: Route, check: Check) -> bool:
    outcome = way(requests.continuation())
    if isinstance(outcome, Raised) or outcome[-1]["reused"] > 0:
        return True
    check.skip(f"{way.name} reused nothing, even of a prompt with its completion")
    return False


def _accepted(
    way: Route, oracle: Route, plainest: Callable[..., requests.Case], check: Check
) -> dict[str, Any]:
    """The way's options, less those that are refused for this model, or fail in the oracle too."""
    accepted = {}
    for name, values in (way.trait("options") or {}).items():
        case = plainest(options={name: values[0]})
        try:
            outcome = way(case)
            unusable = _refused(way, outcome) or (
                isinstance(outcome, Raised) and isinstance(oracle(case), Raised)
            )
        except Unsupported as reason:
            outcome, unusable = reason, True
        if unusable:
            check.note(f"{way.name} refuses {name} for this model: {outcome}")
        else:
            accepted[name] = values
    return accepted


def _sampling(way: Route, cache: Cache) -> dict[str, Any]:
    # Some runtimes report scores from before the penalty, where a tie after it cannot be seen. Such
    # ties are rare enough only at float32's noise.
    return way.trait("sampling") or {} if cache.tolerance <= TOLERANCE else {}


def _called(failure: Failure) -> str:
    options = failure.input["options"] | failure.input.get("sampling", {})
    named = ", ".join(f"{name}={value}" for name, value in options.items())
    return failure.claim.route.name + (f" with {named}" if named else "")


def _how(failure: Failure) -> str:
    actual = failure.shown[1]
    wrong_scores = actual.get("e") == "NaN" or actual.get("e", 0) > TOLERANCE
    what = f"scores (e = {actual['e']})" if wrong_scores else "tokens"
    return f"other {what} from step {actual['step']}"


def _explain_reuse(failure: Failure) -> str:
    if failure.raised:
        count = len(failure.input["requests"])
        return f"{_called(failure)} fails on {count} request(s) that a cold run serves: {failure.raised}"
    actual = failure.shown[1]
    earlier = [answer["prompt"] + answer["tokens"] for answer in failure.actual[: actual["answer"]]]
    history = f"After {', '.join(map(str, earlier))}" if earlier else "With nothing to reuse"
    return f"{history}, {_called(failure)} answers {actual['prompt']} unlike a cold run: {_how(failure)}."


def _explain_batch(failure: Failure) -> str:
    lengths = [len(prompt) for prompt in failure.input["prompts"]]
    if failure.raised:
        return (
            f"{_called(failure)} fails on rows of {lengths} tokens that it takes one by one: {failure.raised}"
        )
    row = failure.shown[1]["answer"]
    what = f"treats row {row} unlike that prompt alone: {_how(failure)}"
    if failure.status is Status.WARN:
        what += ". Padding may not be the cause: alone, it already differs from the uncached pass"
    return f"Among rows of {lengths} tokens, {_called(failure)} {what}."
