"""Which cache classes a property judges, and how far."""

from collections.abc import Iterator
from dataclasses import replace

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Effort, Loaded
from llm_conformance.suites.model.controls import PROBE, Cache, cache_classes


def judged_classes(twin: Loaded, model: Model, check: Check, examples: int) -> Iterator[tuple[Cache, int]]:
    """Each class that this model has, and its share of the search, which may be none."""
    default, *others = cache_classes(twin, model)
    for cache in [default, *others]:
        try:
            if not cache.offered:
                twin.runtime.release.decline(f"the model has no {cache.name} cache")
            fresh = cache.operation(Twin.cached)([PROBE])
        except (Unsupported, CannotJudge) as reason:
            if cache is default:
                raise
            leave_out(check, f"The {cache.name} cache is left out", reason)
            continue
        share = examples if cache is default else check.effort.pick(0, examples // 3, examples // 3)
        if check.options.real_weights and check.effort is not Effort.NIGHTLY:  # a pass can take seconds
            cache, share = replace(cache, max_tokens=min(cache.max_tokens, len(PROBE))), share // 4
        # Both of these faults are reported once, as "one pass".
        if isinstance(fresh, Raised):
            cache = replace(cache, crashes=True)
        elif share and twin.operations(Twin.one_pass) and not cache.holds([PROBE]):
            cache = replace(cache, against_itself=True)
        if share:
            check.note(f"The {cache.name} cache was held to e <= {cache.tolerance:g}.")
        yield cache, share


def leave_out(check: Check, what: str, reason: Exception) -> None:
    if isinstance(reason, Unsupported):
        check.note(f"{what}: {reason}.")
    else:
        check.errors.append(str(reason))
