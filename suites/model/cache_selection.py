"""Decides which cache classes a property tests, with how many cases, and with which steps."""

import re
from dataclasses import replace

from llm_conformance.adapters.errors import Lacks, Raised
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Effort, Failure, Loaded, NotJudged
from llm_conformance.suites.model.controls import PROBE_PROMPT, CacheUnderTest, cache_classes, relation_holds
from llm_conformance.suites.model.histories import extend_steps, history_from_plan
from llm_conformance.suites.model.ties import excuse_top_k_tie

TRIM_REFUSED = NotJudged("trim-refused", "a full sliding-window cache cannot be cropped")


def capability_id(*words: str) -> str:
    """The id that gaps.toml uses for a capability, such as "static-cache-trim"."""
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower()))


def caches_to_test(
    twin: Loaded, model: Model, check: Check, examples: int
) -> list[tuple[CacheUnderTest, int]]:
    """Each cache class that this model has, with the number of examples to generate for it (possibly 0)."""
    default, *others = cache_classes(twin, model)
    examples = default.examples(examples)
    caches = [_probe_cache(default, examples, check)]
    for cache in others:
        with check.part(f"The {cache.name} cache was not tested"):
            caches.append(_probe_cache(cache, check.effort.pick(0, examples // 3, examples // 3), check))
    return caches


def _probe_cache(cache: CacheUnderTest, examples: int, check: Check) -> tuple[CacheUnderTest, int]:
    """Runs one pass on an empty cache, and adjusts the test to the result."""
    if not cache.offered:
        raise Lacks(capability_id(cache.name, "cache"))
    first_pass = cache.operation(Twin.cached)([PROBE_PROMPT])
    if check.options.real_weights and check.effort is not Effort.NIGHTLY:  # a pass can take seconds
        cache = replace(cache, max_tokens=min(cache.max_tokens, len(PROBE_PROMPT)))
        examples //= 4
    # Both of these faults are reported once, by the claim "one pass".
    if isinstance(first_pass, Raised):
        cache = replace(cache, single_pass_fails=True)
    elif examples and cache.twin.operations(Twin.one_pass) and not cache.is_correct_on([PROBE_PROMPT]):
        cache = replace(cache, reference_uses_cache=True)
    if examples:
        check.note(f"The {cache.name} cache was allowed a logit error of up to {cache.tolerance:g}.")
    return cache, examples


def without_refused_steps(cache: CacheUnderTest, check: Check, steps: tuple[str, ...]) -> CacheUnderTest:
    """Tries each of these steps, and removes those that the cache refuses. A refusal must be in gaps.toml."""

    def refuses_step(step: str, chunks: tuple[int, ...] = (3,), count: int = 2, detail: str = "") -> bool:
        history = history_from_plan([*extend_steps(*chunks), (step, count), *extend_steps(1)])
        passes = cache.operation(Twin.history)(history)
        if refused := not isinstance(passes, Raised) and len(passes) == len(chunks):
            check.lacks(capability_id(cache.name, "cache", step, detail))
        return refused

    declared = [step for step in steps if step in cache.steps and cache.twin.operations(Twin.history)]
    accepted = [step for step in declared if not refuses_step(step)]
    refused = set(declared) - set(accepted)
    return replace(
        cache,
        steps=tuple(step for step in cache.steps if step not in refused),
        batch_steps=tuple(step for step in cache.batch_steps if step not in refused),
        # A cache may drop old tokens only on the next pass, and still allow a short trim.
        can_trim_past_window="trim" in accepted
        and not refuses_step("trim", (2 * WINDOW, 1), 2 * WINDOW, "past window"),
    )


def truncate_at_refused_trim(cache: CacheUnderTest, failure: Failure) -> Failure:
    """If the cache may refuse to trim a full window and the history stopped at a trim, drops the rest."""
    if failure.raised or cache.can_trim_past_window or len(failure.actual) >= len(failure.expected):
        return failure
    for index, step in enumerate(failure.input):
        if step[0] == "trim":
            expected = failure.claim.expected(failure.input[:index])
            if not isinstance(expected, Raised) and len(expected) == len(failure.actual):
                return replace(failure, input=failure.input[:index], expected=expected)
    return failure


def excuse_refused_trim_or_tie(cache: CacheUnderTest, failure: Failure) -> NotJudged | None:
    truncated = truncate_at_refused_trim(cache, failure)
    refused_before_any_pass = truncated is not failure and not truncated.expected
    if refused_before_any_pass or relation_holds(cache.relation, truncated.actual, truncated.expected):
        return TRIM_REFUSED
    return excuse_top_k_tie(cache, truncated)
