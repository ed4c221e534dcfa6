"""Which cache classes a property judges, how far, and with which steps."""

import re
from dataclasses import replace

from llm_conformance.adapters.errors import Lacks, Raised
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Effort, Failure, Loaded, NotJudged
from llm_conformance.suites.model.controls import PROBE, Cache, cache_classes, related
from llm_conformance.suites.model.histories import extends, history_of
from llm_conformance.suites.model.ties import excuse_tie

TRIM_REFUSED = NotJudged("trim-refused", "the cache refused to be trimmed past its window")


def capability(*words: str) -> str:
    """The id under which a gaps.toml lists it, such as "static-cache-trim"."""
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower()))


def judged_classes(twin: Loaded, model: Model, check: Check, examples: int) -> list[tuple[Cache, int]]:
    """Each class that this model has, and its share of the search, which may be none."""
    default, *others = cache_classes(twin, model)
    classes = [_probed(default, examples, check)]
    for cache in others:
        with check.part(f"The {cache.name} cache is left out"):
            classes.append(_probed(cache, check.effort.pick(0, examples // 3, examples // 3), check))
    return classes


def _probed(cache: Cache, share: int, check: Check) -> tuple[Cache, int]:
    if not cache.offered:
        raise Lacks(capability(cache.name, "cache"))
    fresh = cache.operation(Twin.cached)([PROBE])
    if check.options.real_weights and check.effort is not Effort.NIGHTLY:  # a pass can take seconds
        cache, share = replace(cache, max_tokens=min(cache.max_tokens, len(PROBE))), share // 4
    # Both of these faults are reported once, as "one pass".
    if isinstance(fresh, Raised):
        cache = replace(cache, crashes=True)
    elif share and cache.twin.operations(Twin.one_pass) and not cache.holds([PROBE]):
        cache = replace(cache, against_itself=True)
    if share:
        check.note(f"The {cache.name} cache was held to e <= {cache.tolerance:g}.")
    return cache, share


def without_refused(cache: Cache, check: Check, steps: tuple[str, ...]) -> Cache:
    """The class without those of these steps that it refuses. Each refusal must be a declared gap."""

    def refuses(step: str, held: int, detail: str = "") -> bool:
        passes = cache.operation(Twin.history)(history_of([*extends(held), (step, 2), *extends(1)]))
        if refused := not isinstance(passes, Raised) and len(passes) == 1:
            check.lacks(capability(cache.name, "cache", step, detail))
        return refused

    offered = [step for step in steps if step in cache.steps and cache.twin.operations(Twin.history)]
    taken = [step for step in offered if not refuses(step, 3)]
    refused = set(offered) - set(taken)
    return replace(
        cache,
        steps=tuple(step for step in cache.steps if step not in refused),
        batch_steps=tuple(step for step in cache.batch_steps if step not in refused),
        trims_past_window="trim" in taken and not refuses("trim", 2 * WINDOW, "past window"),
    )


def until_refusal(cache: Cache, failure: Failure) -> Failure:
    """Without the end of a history that stopped at a trim, if the class is declared to refuse late ones."""
    if failure.raised or cache.trims_past_window or len(failure.actual) >= len(failure.expected):
        return failure
    for at in [at for at, step in enumerate(failure.input) if step[0] == "trim"]:
        expected = failure.claim.expected(failure.input[:at])
        if not isinstance(expected, Raised) and len(expected) == len(failure.actual):
            return replace(failure, input=failure.input[:at], expected=expected)
    return failure


def excuse_history(cache: Cache, failure: Failure) -> NotJudged | None:
    taken = until_refusal(cache, failure)
    if related(cache.relation, taken.actual, taken.expected):
        return TRIM_REFUSED
    return excuse_tie(cache, taken)
