"""A runtime's own generation gives the same text whatever it has seen before, or sees beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Effort, Failure, Loaded, NotJudged, Pipeline, Source, rule
from llm_conformance.suites.model import answers, requests
from llm_conformance.suites.model.controls import Cache, default_cache
from llm_conformance.suites.model.generation_controls import (
    accepted,
    called,
    generates,
    has_oracle,
    have_effects,
    is_hit,
)
from llm_conformance.suites.model.measure import TOLERANCE
from llm_conformance.suites.model.recompute import without_options
from llm_conformance.suites.model.ties import excuse_tie

TOKENS_TIE = NotJudged("token-tie", "the two best tokens tie, so the runs may go on differently")


@rule("cache.reuse", dict.fromkeys(["one prompt", "hit", "option applies", "reuse"], "session"))
def test_reuse(twin: Loaded, model: Model, check: Check) -> None:
    """The runtime's own prefix reuse gives what a cold run gives. That holds under any generation options,
    and a hit is proved.
    """
    cache = default_cache(twin, model, Twin.reuse, "reuses no prefix of its own accord")
    if cache.blocks_generation(check):
        return
    for operation in cache.twin.operations(Twin.reuse):
        cold = operation.using(cold=True)
        if has_oracle(cold, requests.one_request(), cache, check) and is_hit(operation, check):
            choices = {
                "options": accepted(operation, requests.one_request, check),
                "sampling": _sampling(operation, cache, check),
            }
            have_effects(operation, choices, cache, check)
            sources = requests.sessions(choices, check.effort)
            _claim(check, "reuse", operation, cold, sources, cache, _explain_reuse, without_options)
    if check.effort is Effort.NIGHTLY:
        twin.runtime.close()  # mlx keeps a thread for each server that was ever started


@rule("pad.batch", {"one prompt": "batch", "batch": "batch"})
def test_batch(twin: Loaded, model: Model, check: Check) -> None:
    """A padded row gives the logits of the same prompt alone. That holds for any batch size, and in every
    call that prefills.
    """
    cache = default_cache(twin, model, Twin.batch, "takes no batches")
    if broken := cache.blocks_generation(check):
        check.note("Only the padding was varied, since the cache is wrong.")
    for operation in cache.twin.operations(Twin.batch):
        alone, pads = operation.using(alone=True), operation.traits["pads_only"]
        right = not broken and generates(alone, requests.one_row(), cache, check)
        if right or has_oracle(alone, requests.one_row(), None, check):
            options = accepted(operation, requests.one_row, check)
            for name in [each for each in options if each not in pads]:
                case = requests.one_row(options={name: options[name][0]})
                if broken or not generates(alone, case, cache if right else None, check):
                    del options[name]
            sources = requests.batches({"options": options}, check.effort)
            _claim(check, "batch", operation, alone, sources, cache, partial(_explain_batch, cache))


def _claim(
    check: Check,
    label: str,
    operation: Pipeline,
    oracle: Pipeline,
    sources: list[Source],
    cache: Cache,
    explain: Callable[[Failure], str],
    oracle_input: Callable[[requests.Case], requests.Case] | None = None,
) -> None:
    check.that(
        label,
        operation,
        oracle,
        *sources,
        relation=partial(answers.same_answers, tolerance=cache.tolerance),
        show=partial(answers.show, tolerance=cache.tolerance),
        explain=explain,
        excuse=partial(_excuse, cache),
        oracle_input=oracle_input,
    )


def _excuse(cache: Cache, failure: Failure) -> NotJudged | None:
    if not failure.raised and answers.is_tie(failure.actual, failure.expected, cache.tolerance):
        return TOKENS_TIE
    return excuse_tie(cache, failure)


def _padding_to_blame(cache: Cache, failure: Failure) -> bool:
    """Whether some wrong row is right when alone, as the uncached pass tells."""
    for prompt, padded, alone in zip(
        failure.input["prompts"], failure.actual, failure.expected, strict=False
    ):
        if (step := answers.wrong_step(padded, alone, cache.tolerance)) is not None:
            if step >= len(alone["tokens"]):  # nothing was generated here
                return True
            right = cache.twin.operation(Twin.uncached)(prompt + alone["tokens"][:step])
            if isinstance(right, Raised) or answers.same_next_token(
                [alone["logits"][step]], right, cache.tolerance
            ):
                return True
    return False


def _sampling(operation: Pipeline, cache: Cache, check: Check) -> dict[str, Any]:
    # Some runtimes report logits from before the penalty, where a tie after it cannot be seen. Such
    # ties are rare enough only at float32's noise.
    if operation.traits["sampling"] and cache.tolerance > TOLERANCE:
        check.skip(f"penalties are left out, since noise of e = {cache.tolerance:g} could hide a tie")
        return {}
    return dict(operation.traits["sampling"])


def _how(failure: Failure) -> str:
    actual = failure.shown[1]
    wrong_logits = actual.get("e") == "NaN" or actual.get("e", 0) > TOLERANCE
    what = f"logits (e = {actual['e']})" if wrong_logits else "tokens"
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
    if failure.shown[1].get("e") != "NaN" and not _padding_to_blame(cache, failure):
        what += ". Padding may not be the cause: alone, it already differs from the uncached pass"
    return f"Among rows of {lengths} tokens, {called(failure)} {what}."
