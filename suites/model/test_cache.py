"""A cache changes how long a pass takes, never what it gives."""

from dataclasses import replace
from functools import partial

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Loaded, Pipeline, Source, rule
from llm_conformance.suites.model import diagnosis
from llm_conformance.suites.model.classes import (
    excuse_history,
    judged_classes,
    until_refusal,
    without_refused,
)
from llm_conformance.suites.model.controls import (
    CAUSAL,
    HEAD,
    PROBE,
    TAIL,
    Cache,
    NotCausal,
    NoUncachedPass,
    cache_classes,
    declared_classes,
)
from llm_conformance.suites.model.histories import histories, one_pass, rollbacks, splits
from llm_conformance.suites.model.measure import near
from llm_conformance.suites.model.recompute import pass_by_pass, put_first, recompute_history
from llm_conformance.suites.model.ties import excuse_tie

QUANTIZATION = 1.0  # docs/caches.md has what rounding does, and unrelated logits are over 3 apart


@rule(
    "cache.prefix",
    dict.fromkeys(["causal", "one pass", "quantized pass", "split"], "chunks"),
    reports_loading=Twin,
)
def test_prefix(twin: Loaded, model: Model, check: Check) -> None:
    """Any split of a prompt into chunks gives the logits of one uncached pass. That holds for single steps
    too, and for every cache class.
    """
    try:
        cache_classes(twin, model)
    except NotCausal:
        _claim_causal(check, Cache(twin, model, "default"))
        raise
    except NoUncachedPass:
        if twin.operations(Twin.one_pass):
            cache = replace(declared_classes(twin, model)[0], against_itself=True)
            if not isinstance(cache.oracle()([PROBE]), Raised):
                cases = splits(check.effort, 24, cache.max_tokens)
                _claim(check, "split", cache, cache.operation(Twin.cached), cache.oracle(), cases)
        raise
    for cache, examples in judged_classes(twin, model, check, examples=24):
        direct = replace(cache, against_itself=False)
        if cache.quantized:
            _control_quantization(check, direct)
        else:
            _claim(
                check,
                "one pass",
                direct,
                direct.operation(Twin.cached),
                direct.oracle(),
                one_pass(len(PROBE)),
            )
        if examples and not cache.crashes:
            cases = splits(check.effort, examples, cache.max_tokens)
            _claim(check, "split", cache, cache.operation(Twin.cached), cache.oracle(), cases)


@rule("cache.history", {"history": "history", "rollback": "history"})
def test_history(twin: Loaded, model: Model, check: Check) -> None:
    """After any history of steps, a cache gives the logits of one uncached pass. The steps are extend, trim,
    fork, save and load, and the runtime may refuse one. A fork does not disturb its parent. A cache that
    records its passes can undo them, past a window too.
    """
    if not twin.operations(Twin.history):
        raise Unsupported(f"{twin.runtime.name} cannot trim, fork or save a cache")
    for cache, examples in judged_classes(twin, model, check, examples=24):
        if cache.crashes:
            check.blocked_by("cache.prefix", f"one pass on a fresh {cache.name} cache fails")
            continue
        if examples and (cache := without_refused(cache, check, ("trim", "reset"))).steps:
            cases = histories(check.effort, examples, cache.max_tokens, cache.steps, cache.trims_past_window)
            _claim(
                check, "history", cache, cache.operation(Twin.history), cache.oracle(recompute_history), cases
            )
        for operation in cache.twin.operations(Twin.rollback) if cache.name == "default" else []:
            if not cache.blocks_generation(check):
                cache = replace(cache, trims_past_window=True)  # that is what it records its passes for
                cases = rollbacks(examples // 3, cache.max_tokens)
                _claim(
                    check, "rollback", cache, cache.trimmed(operation), cache.oracle(recompute_history), cases
                )


def _claim_causal(check: Check, cache: Cache) -> None:
    check.control(
        "causal",
        cache.oracle(),
        cache.oracle(pass_by_pass),
        [HEAD, TAIL],
        capability=CAUSAL,
        relation=cache.relation,
        show=partial(diagnosis.show, cache),
        explain=diagnosis.explain_not_causal,
    )


def _claim(
    check: Check, label: str, cache: Cache, operation: Pipeline, oracle: Pipeline, cases: Source
) -> None:
    check.that(
        label,
        operation,
        oracle,
        cases,
        relation=cache.relation,
        excuse=partial(excuse_history, cache),
        show=lambda failure: diagnosis.show(cache, until_refusal(cache, failure)),
        explain=partial(diagnosis.explain_one_pass if label == "one pass" else diagnosis.explain, cache),
    )


def _control_quantization(check: Check, cache: Cache) -> None:
    """Such a cache is held against itself, which one that stores nonsense would pass too."""

    def show(failure: Failure) -> tuple[object, object]:
        last = replace(failure, expected=failure.expected[-1:])
        return diagnosis.show(replace(cache, tolerance=QUANTIZATION), last)

    oracle = cache.oracle()
    check.control(
        "quantized pass",
        cache.operation(Twin.cached),
        oracle.after(put_first, tokens=list(cache.holds_first)) if cache.holds_first else oracle,
        [PROBE],
        relation=partial(near, tolerance=QUANTIZATION),
        excuse=partial(excuse_tie, cache),
        show=show,
        explain=partial(diagnosis.explain_one_pass, cache),
    )
