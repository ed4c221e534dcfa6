"""Describes the failures of `cache.prefix` and `cache.history`: what was done, and where logits go wrong."""

from collections.abc import Iterator
from itertools import accumulate, zip_longest
from math import inf
from typing import Any

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Failure
from llm_conformance.suites.model.controls import CacheUnderTest
from llm_conformance.suites.model.histories import plan_from_history, token_chunks
from llm_conformance.suites.model.measure import logit_error, round_error
from llm_conformance.suites.model.wording import describe_logit_error, join_with_and, pluralize

STEP_DESCRIPTIONS = {
    "extend": "feed {}",
    "trim": "crop the last {}",
    "reset": "reset the cache",
    "save": "save the cache",
    "load": "load the saved cache",
    "fork": "continue with a copy of the cache",
    "switch": "switch to the other copy",
}
STEP_PARTICIPLES = {"trim": "cropped", "reset": "reset", "save": "saved", "load": "loaded", "fork": "copied"}


def report_errors_by_position(cache: CacheUnderTest, failure: Failure) -> tuple[Any, Any]:
    """The logit error of each returned row, in the order in which the tokens were fed. NaN becomes null."""
    return report_errors(cache, "error_by_position", [size for _, size in _errors_by_position(failure)])


def report_errors(cache: CacheUnderTest, key: str, errors: list[float]) -> tuple[Any, Any]:
    worst = round_error(max(errors, default=inf))
    return {"error_at_most": cache.tolerance}, {"error": worst, key: list(map(round_error, errors))}


def _errors_by_position(failure: Failure) -> Iterator[tuple[int, float]]:
    """For each row of logits, yields the number of tokens fed before its token, and its logit error."""
    chunk_ends = accumulate(size for step, size in plan_from_history(failure.input) if step == "extend")
    for end, actual, expected in zip_longest(chunk_ends, failure.actual, failure.expected):
        if actual is None or expected is None or actual.shape != expected.shape:
            yield (end or 0) - 1, inf
            continue
        for position, rows in enumerate(zip(actual, expected, strict=True), start=end - len(actual)):
            yield position, logit_error(*rows)


def describe_worst_error(failure: Failure) -> str:
    return describe_logit_error(failure.reported_values[1]["error"])


def explain_single_pass(cache: CacheUnderTest, failure: Failure) -> str:
    if failure.raised:
        return f"A single forward pass on an empty {cache.name} cache fails: {failure.raised}"
    headline = (
        f"A single forward pass on an empty {cache.name} cache gives different logits than a pass without a "
        f"cache ({describe_worst_error(failure)})."
    )
    if cache.quantized:
        return f"{headline} The difference is larger than quantization explains."
    return f"{headline} Nothing has been reused yet, so one of the two code paths computes the model wrongly."


def explain_not_causal(failure: Failure) -> str:
    if failure.raised:
        return f"A forward pass without a cache fails: {failure.raised}"
    first, *rest = map(len, failure.input)
    return (
        f"Attention is not causal: without a cache, the logits of the first {pluralize(first, 'token')} "
        f"change when {sum(rest)} more are appended ({describe_worst_error(failure)}). "
        "In training and scoring, the model can see the tokens that it should predict."
    )


def explain_cache_mismatch(cache: CacheUnderTest, failure: Failure) -> str:
    plan = plan_from_history(failure.input)
    done = dict.fromkeys(STEP_PARTICIPLES[step] for step, _ in plan if step in STEP_PARTICIPLES)
    when = f"after it is {join_with_and(done)}" if done else "when a prompt is fed in chunks"
    steps = ", then ".join(STEP_DESCRIPTIONS[step].format(pluralize(size, "token")) for step, size in plan)
    if failure.raised:
        sentences = [f"The {cache.name} cache fails {when}: {str(failure.raised).rstrip('.')}."]
    else:
        reference = "one pass on an empty cache" if cache.reference_uses_cache else "one pass without a cache"
        sentences = [
            f"The {cache.name} cache gives wrong logits {when}, compared with {reference} "
            f"({describe_worst_error(failure)})."
        ]
    sentences.append(f"To reproduce: {steps}.")
    if not done and not failure.raised:
        sentences.append(_describe_first_wrong_position(cache, failure))
    sentences.append(_describe_other_chunk_sizes(cache))
    return " ".join(sentences)


def _describe_first_wrong_position(cache: CacheUnderTest, failure: Failure) -> str:
    position = next((index for index, size in _errors_by_position(failure) if not size <= cache.tolerance), 0)
    sentence = f"The first wrong logits are at position {position}"
    if position == WINDOW and not cache.twin.runtime.options.real_weights:
        return f"{sentence}, which is the sliding window size of the tiny test model."
    return f"{sentence}."


def _describe_other_chunk_sizes(cache: CacheUnderTest) -> str:
    single_tokens_work = cache.is_correct_on(token_chunks(1, *[1] * (2 * WINDOW)))
    chunks_work = cache.is_correct_on(token_chunks(2, 2, WINDOW + 1, 3))
    return {
        (True, True): "On other inputs, feeding one token at a time and feeding several at once both work.",
        (True, False): "Feeding one token at a time works, but feeding several at once does not.",
        (False, True): "Feeding several tokens at once works, but feeding one at a time does not.",
        (False, False): "Neither feeding one token at a time nor feeding several at once works.",
    }[single_tokens_work, chunks_work]
