"""A KV cache may change how long a forward pass takes, but never its logits."""

from dataclasses import replace
from functools import partial

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Loaded, Pipeline, Source, rule
from llm_conformance.suites.model import cache_findings
from llm_conformance.suites.model.cache_selection import (
    caches_to_test,
    excuse_refused_trim_or_tie,
    truncate_at_refused_trim,
    without_refused_steps,
)
from llm_conformance.suites.model.controls import (
    CAUSAL_CAPABILITY,
    PROBE_PREFIX,
    PROBE_PROMPT,
    PROBE_SUFFIX,
    CacheUnderTest,
    NotCausal,
    UncachedPassFailed,
    cache_classes,
    declared_cache_classes,
)
from llm_conformance.suites.model.histories import (
    cache_history_cases,
    prompt_split_cases,
    rollback_cases,
    single_pass_case,
)
from llm_conformance.suites.model.measure import median_row_matches
from llm_conformance.suites.model.recompute import pass_by_pass, prepend_chunk, recompute_history
from llm_conformance.suites.model.ties import excuse_top_k_tie

# Quantization gives a logit error of up to 0.09 at 8 bits and 0.66 in fp8. Unrelated logits give over 3.
QUANTIZED_TOLERANCE = 1.0


@rule(
    "cache.prefix",
    dict.fromkeys(["causal", "one pass", "quantized pass", "split"], "chunks"),
    reports_loading=Twin,
)
def test_prefix(twin: Loaded, model: Model, check: Check) -> None:
    """Feeding a prompt through the KV cache in chunks gives the same logits as one uncached pass. This is
    checked for every cache class, and includes feeding one token at a time.
    """
    try:
        cache_classes(twin, model)
    except NotCausal:
        _check_causal_attention(check, CacheUnderTest(twin, model, "default"))
        raise
    except UncachedPassFailed:
        if twin.operations(Twin.one_pass):
            cache = replace(declared_cache_classes(twin, model)[0], reference_uses_cache=True)
            if not isinstance(cache.oracle()([PROBE_PROMPT]), Raised):
                cases = prompt_split_cases(check.effort, 24, cache.max_tokens)
                _check_logits(check, "split", cache, cache.operation(Twin.cached), cache.oracle(), cases)
        raise
    for cache, examples in caches_to_test(twin, model, check, examples=24):
        _check_single_pass(check, replace(cache, reference_uses_cache=False))
        if examples and not cache.single_pass_fails:
            cases = prompt_split_cases(check.effort, examples, cache.max_tokens)
            _check_logits(check, "split", cache, cache.operation(Twin.cached), cache.oracle(), cases)


@rule("cache.history", {"history": "history", "rollback": "history"})
def test_history(twin: Loaded, model: Model, check: Check) -> None:
    """A KV cache that is extended, cropped, copied, saved or loaded still gives the logits of an uncached
    pass. The runtime may refuse an operation. Changing a copy does not affect the original. A cache that
    records its passes can roll them back, even past a sliding window.
    """
    if not twin.operations(Twin.history):
        raise Unsupported(f"{twin.runtime.name} has no API to crop, copy or save a KV cache")
    for cache, examples in caches_to_test(twin, model, check, examples=24):
        if cache.single_pass_fails:
            check.blocked_by("cache.prefix", f"a single forward pass on an empty {cache.name} cache fails")
            continue
        if examples and (cache := without_refused_steps(cache, check, ("trim", "reset"))).steps:
            cases = cache_history_cases(
                check.effort, examples, cache.max_tokens, cache.steps, cache.can_trim_past_window
            )
            oracle = cache.oracle(recompute_history)
            _check_logits(check, "history", cache, cache.operation(Twin.history), oracle, cases)
        if cache.name != "default":
            continue
        for operation in cache.twin.operations(Twin.rollback):
            if not cache.block_if_broken(check):
                cache = replace(cache, can_trim_past_window=True)  # this is why it records its passes
                cases = rollback_cases(examples // 3, cache.max_tokens)
                oracle = cache.oracle(recompute_history)
                _check_logits(check, "rollback", cache, cache.limit_vocabulary(operation), oracle, cases)


def _check_causal_attention(check: Check, cache: CacheUnderTest) -> None:
    check.control(
        "causal",
        cache.oracle(),
        cache.oracle(pass_by_pass),
        [PROBE_PREFIX, PROBE_SUFFIX],
        capability=CAUSAL_CAPABILITY,
        relation=cache.relation,
        show=partial(cache_findings.report_errors_by_position, cache),
        explain=cache_findings.explain_not_causal,
    )


def _check_logits(
    check: Check, label: str, cache: CacheUnderTest, operation: Pipeline, oracle: Pipeline, cases: Source
) -> None:
    def report_errors(failure: Failure) -> tuple[object, object]:
        return cache_findings.report_errors_by_position(cache, truncate_at_refused_trim(cache, failure))

    explain = (
        cache_findings.explain_single_pass if label == "one pass" else cache_findings.explain_cache_mismatch
    )
    check.that(
        label,
        operation,
        oracle,
        cases,
        relation=cache.relation,
        excuse=partial(excuse_refused_trim_or_tie, cache),
        show=report_errors,
        explain=partial(explain, cache),
    )


def _check_single_pass(check: Check, cache: CacheUnderTest) -> None:
    if cache.quantized:
        _check_quantized_pass(check, cache)
    else:
        cases = single_pass_case(len(PROBE_PROMPT))
        _check_logits(check, "one pass", cache, cache.operation(Twin.cached), cache.oracle(), cases)


def _check_quantized_pass(check: Check, cache: CacheUnderTest) -> None:
    """Other claims compare a quantized cache with itself, which would pass even if it stored garbage."""

    def report_errors(failure: Failure) -> tuple[object, object]:
        last_pass = replace(failure, expected=failure.expected[-1:])
        return cache_findings.report_errors_by_position(
            replace(cache, tolerance=QUANTIZED_TOLERANCE), last_pass
        )

    oracle = cache.oracle()
    check.control(
        "quantized pass",
        cache.operation(Twin.cached),
        oracle.after(prepend_chunk, tokens=list(cache.holds_first)) if cache.holds_first else oracle,
        [PROBE_PROMPT],
        relation=partial(median_row_matches, tolerance=QUANTIZED_TOLERANCE),
        excuse=partial(excuse_top_k_tie, cache),
        show=report_errors,
        explain=partial(cache_findings.explain_single_pass, cache),
    )
