"""Rows that share a cache get what they would get alone."""

from functools import partial
from math import inf
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Loaded, rule
from llm_conformance.suites.model import diagnosis, requests
from llm_conformance.suites.model.batch_histories import batch_histories, plan_of
from llm_conformance.suites.model.classes import (
    excuse_history,
    judged_classes,
    until_refusal,
    without_refused,
)
from llm_conformance.suites.model.controls import Cache, cache_classes
from llm_conformance.suites.model.generation_controls import blocks_batches
from llm_conformance.suites.model.generations import arrivals
from llm_conformance.suites.model.measure import error
from llm_conformance.suites.model.recompute import recompute_batch
from llm_conformance.suites.model.step_claims import claim_steps


@rule("cache.batch", {"rows": "batch history", "running batch": "arrivals"})
def test_batch(twin: Loaded, model: Model, check: Check) -> None:
    """Warm caches that are merged, extracted, reordered, repeated or selected give each row's own logits. So
    does a running batch that rows join and leave.
    """
    if not twin.operations(Twin.batch_history) + twin.operations(Twin.continuous):
        raise Unsupported(f"{twin.runtime.name} has no calls that rearrange the rows of a cache")
    default = cache_classes(twin, model)[0]
    if default.blocks_generation(check) or blocks_batches(default, [3, 3, 3], check):
        return
    for cache, examples in judged_classes(twin, model, check, examples=12):
        if cache.batch_steps and cache.crashes:
            check.blocked_by("cache.prefix", f"one pass on a fresh {cache.name} cache fails")
        elif cache.batch_steps and examples:
            cache = without_refused(cache, check, ("trim",))
            check.that(
                "rows",
                cache.operation(Twin.batch_history),
                cache.oracle(recompute_batch),
                *batch_histories(check.effort, examples, cache.max_tokens, cache.batch_steps),
                relation=cache.relation,
                excuse=partial(excuse_history, cache),
                show=partial(_show, cache),
                explain=partial(_explain, cache),
            )
    if not blocks_batches(default, [WINDOW + 5, 1, 4], check):
        for operation in default.twin.operations(Twin.continuous):
            sources = arrivals(operation.traits["options"], operation.traits["arrivals"], check.effort)
            claim_steps(check, "running batch", operation, default, sources, _answers, _asked)


def _show(cache: Cache, failure: Failure) -> tuple[Any, Any]:
    failure = until_refusal(cache, failure)
    errors = list(map(error, failure.actual, failure.expected))
    if len(failure.actual) != len(failure.expected):
        errors.append(inf)
    return diagnosis.show_errors(cache, "error_by_pass", errors)


def _explain(cache: Cache, failure: Failure) -> str:
    story = ", then ".join(_told(step, size) for step, size in plan_of(failure.input))
    if failure.raised:
        return f"With the {cache.name} cache, {story}. That fails: {failure.raised}"
    return (
        f"With the {cache.name} cache, {story}. A row then gets other logits than it does alone "
        f"({diagnosis.size_of(failure)})."
    )


def _told(step: str, size: Any) -> str:
    if step == "merge":
        return f"caches of {' and '.join('+'.join(map(str, chunks)) for chunks in size)} tokens are merged in"
    return {
        "extend": "{0[0]} row(s) are fed {0[1]} token(s)",
        "extract": "row {0[0]} is extracted and fed {0[1]} token(s)",
        "select": "rows {0} are selected",
        "reorder": "the rows are reordered to {0}",
        "repeat": "each row is repeated {0} times",
        "trim": "{0} token(s) are trimmed",
    }[step].format(size)


def _answers(case: requests.Case) -> list[list[Any]]:
    rows = [row for row in case["rows"] if "withdrawn" not in row]
    return [[row["prompt"], row.get("leaves", row["generate"])] for row in rows]


def _asked(case: requests.Case) -> str:
    words = {
        "cached": "{} cached",
        "joins": "joins at step {}",
        "leaves": "cancelled after {}",
        "withdrawn": "withdrawn",
    }
    rows = [
        ", ".join(
            [
                f"{len(row['prompt'])} + {row['generate']} tokens",
                *(words[k].format(row[k]) for k in words if k in row),
            ]
        )
        for row in case["rows"]
    ]
    return f"With rows of {'; '.join(rows)}"
