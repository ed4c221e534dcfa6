"""A runtime's own generation gives the same text whatever it has seen before, or sees beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twin import MODEL_TYPES
from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.rules import rule
from llm_conformance.harness.sources import Source
from llm_conformance.harness.wire import Raised
from llm_conformance.reports.results import Status
from llm_conformance.suites import answers, requests
from llm_conformance.suites.controls import BROKEN_CACHE, Cache, cache_classes
from llm_conformance.suites.generation_controls import (
    accepted,
    called,
    generates,
    has_oracle,
    have_effects,
    is_hit,
)
from llm_conformance.suites.measure import TOLERANCE


@rule("cache.reuse", dict.fromkeys(["one prompt", "hit", "option applies", "reuse"], "session"))
def test_reuse(twin: Subject, model: Model, check: Check) -> None:
    """The runtime's own prefix reuse gives what a cold run gives, under any generation options, and a
    hit is proved.
    """
    cache = _default_cache(twin, model, "reuse", "reuses no prefix of its own accord")
    if cache.is_broken():
        check.blocked_by("cache.prefix", f"{BROKEN_CACHE}, so its reuse cannot be judged")
        return
    for way in cache.twin.ways("reuse"):
        cold = way.using(cold=True)
        if has_oracle(cold, requests.one_request(), cache, check) and is_hit(way, check):
            choices = {
                "options": accepted(way, requests.one_request, check),
                "sampling": _sampling(way, cache),
            }
            have_effects(way, choices, cache, check)
            sources = requests.sessions(choices, check.effort)
            _claim(check, "reuse", way, cold, sources, cache, _explain_reuse, _without_options)


@rule("pad.batch", {"one prompt": "batch", "batch": "batch"})
def test_batch(twin: Subject, model: Model, check: Check) -> None:
    """A padded row gives the scores of the same prompt alone, for any batch size and through every way
    that the runtime prefills.
    """
    cache = _default_cache(twin, model, "batch", "takes no batches")
    if broken := cache.is_broken():
        check.blocked_by("cache.prefix", f"only padding was varied, since {BROKEN_CACHE}")
    for way in cache.twin.ways("batch"):
        alone, pads = way.using(alone=True), way.trait("pads_only") or ()
        right = not broken and generates(alone, requests.one_row(), cache, check)
        if right or has_oracle(alone, requests.one_row(), None, check):
            options = accepted(way, requests.one_row, check)
            for name in [each for each in options if each not in pads]:
                case = requests.one_row(options={name: options[name][0]})
                if broken or not generates(alone, case, cache if right else None, check):
                    del options[name]
            sources = requests.batches({"options": options}, check.effort)
            _claim(check, "batch", way, alone, sources, cache, partial(_explain_batch, cache))


def _default_cache(twin: Subject, model: Model, role: str, lack: str) -> Cache:
    if not twin.ways(role):
        raise Unsupported(f"{twin.runtime.adapter.name} {lack}")
    return cache_classes(twin, model)[0]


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


def _sampling(way: Route, cache: Cache) -> dict[str, Any]:
    # Some runtimes report scores from before the penalty, where a tie after it cannot be seen. Such
    # ties are rare enough only at float32's noise.
    return way.trait("sampling") or {} if cache.tolerance <= TOLERANCE else {}


def _how(failure: Failure) -> str:
    actual = failure.shown[1]
    wrong_scores = actual.get("e") == "NaN" or actual.get("e", 0) > TOLERANCE
    what = f"scores (e = {actual['e']})" if wrong_scores else "tokens"
    return f"other {what} from step {actual['step']}"


def _explain_reuse(failure: Failure) -> str:
    if failure.raised:
        count = len(failure.input["requests"])
        return f"{called(failure)} fails on {count} request(s) that a cold run serves: {failure.raised}"
    actual = failure.shown[1]
    earlier = [answer["prompt"] + answer["tokens"] for answer in failure.actual[: actual["answer"]]]
    history = f"After {', '.join(map(str, earlier))}" if earlier else "With nothing to reuse"
    return (
        f"{history}, {called(failure)} answers {actual.get('prompt', '')} unlike a cold run: {_how(failure)}."
    )


def _explain_batch(cache: Cache, failure: Failure) -> str:
    lengths = [len(prompt) for prompt in failure.input["prompts"]]
    if failure.raised:
        return (
            f"{called(failure)} fails on rows of {lengths} tokens that it takes one by one: {failure.raised}"
        )
    row = failure.shown[1]["answer"]
    what = f"treats row {row} unlike that prompt alone: {_how(failure)}"
    if not _padding_to_blame(cache, failure):
        what += ". Padding may not be the cause: alone, it already differs from the uncached pass"
    return f"Among rows of {lengths} tokens, {called(failure)} {what}."
