"""A cache changes how long a pass takes, never what it gives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.adapters.recompute import recompute_history
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.check import Check
from llm_conformance.harness.options import Effort
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.rules import rule
from llm_conformance.harness.sources import Source
from llm_conformance.harness.wire import Raised
from llm_conformance.suites import diagnosis
from llm_conformance.suites.controls import PROBE, Cache, cache_classes
from llm_conformance.suites.histories import extends, histories, history_of, one_pass, splits


@rule("cache.prefix")
def test_prefix(twin: Subject, model: Model, check: Check) -> None:
    """Any split of a prompt into chunks and single steps gives the scores of one uncached pass,
    for every cache class.
    """
    for cache, examples in _classes(twin, model, check, examples=24):
        if not cache.quantized:
            direct = replace(cache, against_itself=False)
            _claim(check, "one pass", direct, direct.way("cached"), direct.oracle(), one_pass(len(PROBE)))
        if not cache.crashes:
            cases = splits(check.effort, examples, cache.max_tokens)
            _claim(check, "split", cache, cache.way("cached"), cache.oracle(), cases)


@rule("cache.history")
def test_history(twin: Subject, model: Model, check: Check) -> None:
    """Any history of extend, trim, fork, save and load gives the scores of one uncached pass over the
    tokens that it leaves, or the runtime refuses the step. A fork does not disturb its parent.
    """
    if not twin.ways("history"):
        raise Unsupported(f"{twin.runtime.adapter.name} cannot trim, fork or save a cache")
    for cache, examples in _classes(twin, model, check, examples=24):
        if cache.crashes:
            raise Unsupported("one pass on a fresh cache fails: see cache.prefix")
        if not cache.steps:
            continue
        cases = histories(check.effort, examples, cache.max_tokens, _steps_taken(cache, check))
        _claim(check, "history", cache, cache.way("history"), cache.oracle(recompute_history), cases)


def _claim(check: Check, label: str, cache: Cache, way: Route, oracle: Route, cases: Source) -> None:
    check.that(
        label,
        way,
        oracle,
        cases,
        relation=cache.relation,
        grade=partial(cache.grade, note=check.note),
        show=partial(diagnosis.show, cache),
        explain=partial(diagnosis.explain_one_pass if label == "one pass" else diagnosis.explain, cache),
    )


def _classes(twin: Subject, model: Model, check: Check, examples: int) -> Iterator[tuple[Cache, int]]:
    """Each class that works with this model at all, and its share of the search."""
    default, *others = cache_classes(twin, model)
    for cache in [default] if check.effort is Effort.QUICK else [default, *others]:
        try:
            fresh = cache.way("cached")([PROBE])
        except Unsupported as reason:
            if cache is default:
                raise
            fresh = Raised("unsupported", str(reason))
        if isinstance(fresh, Raised) and cache is not default:
            check.note(f"The {cache.name} cache is refused for this model: {fresh.message}")
            continue
        share = examples if cache is default else examples // 3
        if check.options.real_weights and check.effort is not Effort.NIGHTLY:  # a pass can take seconds
            cache, share = replace(cache, max_tokens=min(cache.max_tokens, len(PROBE))), share // 4
        # Both of these faults are reported once, as "one pass".
        if isinstance(fresh, Raised):
            cache = replace(cache, crashes=True)
        elif twin.ways("one_pass") and not cache.holds([PROBE]):
            cache = replace(cache, against_itself=True)
        check.note(f"The {cache.name} cache was held to e <= {cache.tolerance:g}.")
        yield cache, share


def _steps_taken(cache: Cache, check: Check) -> list[str]:
    """A refusal ends a history, so a cache that is never trimmed is not asked to be."""
    outcome = cache.way("history")(history_of([*extends(3), ("trim", 1), *extends(1)]))
    if "trim" in cache.steps and not isinstance(outcome, Raised) and len(outcome) == 1:
        check.note(f"The {cache.name} cache refuses to be trimmed.")
        return [step for step in cache.steps if step != "trim"]
    return list(cache.steps)
