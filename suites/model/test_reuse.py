"""A request's output does not depend on earlier requests, or on the other prompts in its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Effort, Failure, Loaded, NotJudged, Pipeline, Source, rule
from llm_conformance.suites.model import outputs, requests
from llm_conformance.suites.model.controls import CacheUnderTest, default_cache
from llm_conformance.suites.model.generation_controls import (
    accepted_options,
    check_options_take_effect,
    check_prefix_is_reused,
    check_single_prompt,
    check_usable_as_reference,
)
from llm_conformance.suites.model.measure import FLOAT32_TOLERANCE
from llm_conformance.suites.model.recompute import without_options
from llm_conformance.suites.model.ties import excuse_top_k_tie
from llm_conformance.suites.model.wording import describe_call, join_with_and, pluralize

TOP_TOKENS_TIE = NotJudged("token-tie", "the two most likely tokens tie, so the two runs may validly diverge")


@rule("cache.reuse", dict.fromkeys(["one prompt", "hit", "option applies", "reuse"], "session"))
def test_reuse(twin: Loaded, model: Model, check: Check) -> None:
    """A request that reuses a cached prompt prefix gets the same output as with an empty cache. This is
    checked under each generation option, after confirming that the cache really is hit.
    """
    cache = default_cache(twin, model, Twin.reuse, "does not reuse cached prompt prefixes between requests")
    if cache.block_if_broken(check):
        return
    for operation in cache.twin.operations(Twin.reuse):
        cold = operation.using(cold=True)
        if not check_usable_as_reference(cold, requests.single_request_session(), cache, check):
            continue
        if not check_prefix_is_reused(operation, check):
            continue
        option_values = {
            "options": accepted_options(operation, requests.single_request_session, check),
            "sampling": _sampling_options_to_test(operation, cache, check),
        }
        check_options_take_effect(operation, option_values, cache, check)
        sources = requests.session_sources(option_values, check.effort, cache.examples(8))
        _check_outputs_match(check, "reuse", operation, cold, sources, cache, _explain_reuse, without_options)
    if check.effort is Effort.NIGHTLY:
        twin.runtime.close()  # mlx keeps a thread for every server that was ever started


@rule("pad.batch", {"one prompt": "batch", "batch": "batch"})
def test_batch(twin: Loaded, model: Model, check: Check) -> None:
    """A prompt in a padded batch gets the same logits as it does alone. This is checked for several batch
    sizes, and for every call that prefills a batch.
    """
    cache = default_cache(twin, model, Twin.batch, "does not support batched generation")
    if cache_is_broken := cache.block_if_broken(check):
        check.note("Only padding options were tested, because the KV cache is already wrong for this model.")
    for operation in cache.twin.operations(Twin.batch):
        alone = operation.using(alone=True)
        is_correct = not cache_is_broken and check_single_prompt(
            alone, requests.single_row_batch(), cache, check
        )
        if not (is_correct or check_usable_as_reference(alone, requests.single_row_batch(), None, check)):
            continue
        options = accepted_options(operation, requests.single_row_batch, check)
        for name, values in list(options.items()):
            if name in operation.traits["pads_only"]:
                continue
            case = requests.single_row_batch(options={name: values[0]})
            if cache_is_broken or not check_single_prompt(alone, case, cache if is_correct else None, check):
                del options[name]
        sources = requests.batch_sources({"options": options}, check.effort, cache.examples(12))
        _check_outputs_match(check, "batch", operation, alone, sources, cache, _explain_batch)


def _check_outputs_match(
    check: Check,
    label: str,
    operation: Pipeline,
    oracle: Pipeline,
    sources: list[Source],
    cache: CacheUnderTest,
    explain: Callable[[CacheUnderTest, Failure], str],
    oracle_input: Callable[[requests.Case], requests.Case] | None = None,
) -> None:
    check.that(
        label,
        operation,
        oracle,
        *sources,
        relation=partial(outputs.outputs_match, tolerance=cache.tolerance),
        show=partial(outputs.report_output_mismatch, tolerance=cache.tolerance),
        explain=partial(explain, cache),
        excuse=partial(_excuse_any_tie, cache),
        oracle_input=oracle_input,
    )


def _excuse_any_tie(cache: CacheUnderTest, failure: Failure) -> NotJudged | None:
    if not failure.raised and outputs.diverges_only_at_ties(
        failure.actual, failure.expected, cache.tolerance
    ):
        return TOP_TOKENS_TIE
    return excuse_top_k_tie(cache, failure)


def _is_caused_by_batching(cache: CacheUnderTest, failure: Failure) -> bool:
    """Whether some row that is wrong in the batch matches the uncached pass when it runs alone."""
    rows = zip(failure.input["prompts"], failure.actual, failure.expected, strict=False)
    for prompt, batched, alone in rows:
        step = outputs.first_wrong_step(batched, alone, cache.tolerance)
        if step is None:
            continue
        if step >= len(alone["tokens"]):  # no token was generated at this step
            return True
        uncached = cache.twin.operation(Twin.uncached)(prompt + alone["tokens"][:step])
        if isinstance(uncached, Raised):
            return True
        if outputs.next_token_logits_match([alone["logits"][step]], uncached, cache.tolerance):
            return True
    return False


def _sampling_options_to_test(operation: Pipeline, cache: CacheUnderTest, check: Check) -> dict[str, Any]:
    # Some runtimes report the logits from before the penalty, which do not reveal a tie after it. Such ties
    # are rare enough only at the noise level of float32.
    if operation.traits["sampling"] and cache.tolerance > FLOAT32_TOLERANCE:
        check.skip(
            "repetition penalties were not tested, because rounding noise (a logit error of up to "
            f"{cache.tolerance:g}) could change which token is chosen"
        )
        return {}
    return dict(operation.traits["sampling"])


def _explain_reuse(cache: CacheUnderTest, failure: Failure) -> str:
    call = describe_call(failure)
    cold_run = "a run with an empty cache"
    if options := failure.input["options"]:
        cold_run += f" and no {join_with_and(options)}"
    if failure.raised:
        count = len(failure.input["requests"])
        sent = "a single request" if count == 1 else f"a sequence of {count} requests"
        return f"{call} fails on {sent} that {cold_run} can serve: {failure.raised}"
    actual = failure.reported_values[1]
    mismatch = outputs.describe_output_mismatch(failure, cache.tolerance, cold_run)
    if "answers" in actual:
        return f"{call} {mismatch}."
    prompt = actual.get("prompt", [])
    where = f"The first difference is at generation step {actual['step']} for the prompt {prompt}."
    earlier = [output["prompt"] + output["tokens"] for output in failure.actual[: actual["answer"]]]
    if not earlier:
        return f"Even on the first request, {call} {mismatch}. {where}"
    return (
        f"After {pluralize(len(earlier), 'earlier request')}, {call} {mismatch}. {where} "
        f"The previous prompt and its completion were {earlier[-1]}."
    )


def _explain_batch(cache: CacheUnderTest, failure: Failure) -> str:
    call = describe_call(failure)
    lengths = [len(prompt) for prompt in failure.input["prompts"]]
    batch = f"a batch with {pluralize(len(lengths), 'prompt')} of length {join_with_and(lengths)}"
    if failure.raised:
        return f"{call} fails on {batch}, although each prompt works alone: {failure.raised}"
    actual = failure.reported_values[1]
    mismatch = outputs.describe_output_mismatch(failure, cache.tolerance, "the same prompt run alone")
    summary = f"In {batch}, {call} {mismatch}."
    if "answers" in actual:
        return summary
    unit = "generation step" if "tokens" in actual else "position"
    summary += f" The first difference is at {unit} {actual['step']} of row {actual['answer']}."
    if actual.get("e") != "NaN" and not _is_caused_by_batching(cache, failure):
        summary += (
            " Padding may not be the cause: run alone, the prompt already differs from an uncached pass."
        )
    return summary
