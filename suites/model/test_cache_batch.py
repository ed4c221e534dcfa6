"""Rows that share a cache get what they would get alone."""

from functools import partial
from math import isfinite
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Loaded, rule
from llm_conformance.suites.model import requests
from llm_conformance.suites.model.batch_histories import batch_histories, plan_of
from llm_conformance.suites.model.classes import judged_classes
from llm_conformance.suites.model.controls import Cache, cache_classes
from llm_conformance.suites.model.generation_controls import known_to_spoil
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
        raise Unsupported(f"{twin.runtime.adapter.name} has no calls that rearrange the rows of a cache")
    default = cache_classes(twin, model)[0]
    if default.is_known_broken(check) or known_to_spoil(default, [3, 3, 3], "any batch", check):
        return
    for cache, examples in judged_classes(twin, model, check, examples=12):
        if examples and cache.batch_steps and not cache.crashes:
            check.that(
                "rows",
                cache.operation(Twin.batch_history),
                cache.oracle(recompute_batch),
                *batch_histories(check.effort, examples, cache.max_tokens, cache.batch_steps),
                relation=cache.relation,
                grade=partial(cache.grade_generation, check),
                show=partial(_show, cache),
                explain=partial(_explain, cache),
            )
    if not known_to_spoil(default, [WINDOW + 5, 1, 4], "padding", check):
        for operation in default.twin.operations(Twin.continuous):
            sources = arrivals(operation.traits["options"], operation.traits["arrivals"], check.effort)
            claim_steps(check, "running batch", operation, default, sources, _answers, _asked)


def _show(cache: Cache, failure: Failure) -> tuple[Any, Any]:
    pairs = zip(failure.actual, failure.expected, strict=False)
    errors = [error(got, right) if got.shape == right.shape else float("inf") for got, right in pairs]
    shown = [float(f"{e:.2g}") if isfinite(e) else None for e in errors]
    worst = None if None in shown else max(e or 0.0 for e in shown)
    return {"error_at_most": cache.tolerance}, {"error": worst, "error_by_pass": shown}


def _explain(cache: Cache, failure: Failure) -> str:
    story = ", then ".join(_told(step, size) for step, size in plan_of(failure.input))
    if failure.raised:
        return f"With the {cache.name} cache, {story}. That fails: {failure.raised}"
    size = failure.shown[1]["error"]
    return (
        f"With the {cache.name} cache, {story}. A row then gets other logits than it does alone "
        f"({'NaN, or rows missing' if size is None else f'e = {size:g}'})."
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
