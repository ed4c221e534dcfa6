"""Each row of a batched KV cache gets the logits that it would get alone."""

from functools import partial
from math import inf
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Loaded, rule
from llm_conformance.suites.model import cache_findings, requests
from llm_conformance.suites.model.attention import check_attention
from llm_conformance.suites.model.batch_histories import batch_history_sources, plan_from_batch_history
from llm_conformance.suites.model.cache_selection import (
    caches_to_test,
    excuse_refused_trim_or_tie,
    truncate_at_refused_trim,
    without_refused_steps,
)
from llm_conformance.suites.model.controls import CacheUnderTest, cache_classes
from llm_conformance.suites.model.generation_cases import continuous_batch_sources
from llm_conformance.suites.model.generation_controls import block_if_batching_broken
from llm_conformance.suites.model.measure import logit_error
from llm_conformance.suites.model.recompute import recompute_batch
from llm_conformance.suites.model.step_claims import check_steps_match_uncached
from llm_conformance.suites.model.wording import format_options, join_with_and, pluralize

BATCH_STEP_PARTICIPLES = {
    "merge": "merged",
    "extract": "extracted",
    "select": "selected",
    "reorder": "reordered",
    "repeat": "repeated",
    "trim": "cropped",
}


@rule("cache.batch", {"rows": "batch history", "running batch": "arrivals", "attention": "attention steps"})
def test_batch(twin: Loaded, model: Model, check: Check) -> None:
    """Each row of a batched KV cache keeps its own logits when rows are merged, extracted, reordered,
    repeated or selected. The same is true in continuous batching, where requests join and leave, and
    each has its own options. Attention masks hide exactly what they should.
    """
    if not twin.operations(Twin.batch_history) + twin.operations(Twin.continuous):
        raise Unsupported(f"{twin.runtime.name} has no API to rearrange the rows of a batched KV cache")
    default = cache_classes(twin, model)[0]
    if default.block_if_broken(check) or block_if_batching_broken(default, [3, 3, 3], check):
        return
    for cache, examples in caches_to_test(twin, model, check, examples=12):
        if cache.batch_steps and cache.single_pass_fails:
            check.blocked_by("cache.prefix", f"a single forward pass on an empty {cache.name} cache fails")
        elif cache.batch_steps and examples:
            cache = without_refused_steps(cache, check, ("trim",))
            check.that(
                "rows",
                cache.operation(Twin.batch_history),
                cache.oracle(recompute_batch),
                *batch_history_sources(check.effort, examples, cache.max_tokens, cache.batch_steps),
                relation=cache.relation,
                excuse=partial(excuse_refused_trim_or_tie, cache),
                show=partial(_report_errors_by_pass, cache),
                explain=partial(_explain_row_mismatch, cache),
            )
    if default.is_plain:
        check_attention(check, default)
    if not block_if_batching_broken(default, [WINDOW + 5, 1, 4], check):
        for operation in default.twin.operations(Twin.continuous):
            traits = operation.traits
            if traits["plain_only"] and not default.is_plain:
                continue
            row_options = traits["row_options"] if default.is_plain else {}
            examples = 3 if row_options else default.examples(6)
            sources = continuous_batch_sources(
                default.sample(traits["options"], few=1),
                traits["arrivals"],
                row_options,
                check.effort,
                examples,
            )
            check_steps_match_uncached(
                check, "running batch", operation, default, sources, _expected_shapes, _describe_requests
            )


def _report_errors_by_pass(cache: CacheUnderTest, failure: Failure) -> tuple[Any, Any]:
    failure = truncate_at_refused_trim(cache, failure)
    errors = list(map(logit_error, failure.actual, failure.expected))
    if len(failure.actual) != len(failure.expected):
        errors.append(inf)
    return cache_findings.report_errors(cache, "error_by_pass", errors)


def _explain_row_mismatch(cache: CacheUnderTest, failure: Failure) -> str:
    plan = plan_from_batch_history(failure.input)
    done = dict.fromkeys(BATCH_STEP_PARTICIPLES[step] for step, _ in plan if step != "extend")
    when = f"when rows are {join_with_and(done)}" if done else "on a batch"
    steps = ", then ".join(_describe_batch_step(step, size) for step, size in plan)
    if failure.raised:
        headline = f"The {cache.name} cache fails {when}: {str(failure.raised).rstrip('.')}."
    else:
        headline = (
            f"The {cache.name} cache gives wrong logits {when}, compared with running each row alone "
            f"({cache_findings.describe_worst_error(failure)})."
        )
    return f"{headline} To reproduce: {steps}."


def _describe_batch_step(step: str, size: Any) -> str:
    match step:
        case "extend":
            return f"feed {pluralize(size[1], 'token')} per row to {pluralize(size[0], 'row')}"
        case "extract":
            return f"extract row {size[0]} and feed it {pluralize(size[1], 'token')}"
        case "merge":
            lengths = join_with_and("+".join(map(str, chunks)) for chunks in size)
            return f"merge in {pluralize(len(size), 'cache')} of length {lengths}"
        case "select":
            return f"select the rows {size}"
        case "reorder":
            return f"reorder the rows to {size}"
        case "repeat":
            return f"repeat each row {pluralize(size, 'time')}"
        case _:
            return f"crop the last {pluralize(size, 'token')}"


def _expected_shapes(case: requests.Case) -> list[list[Any]]:
    rows = [row for row in case["rows"] if "withdrawn" not in row]
    return [[row["prompt"], row.get("leaves", row["generate"]), row.get("options", {})] for row in rows]


def _describe_requests(case: requests.Case) -> str:
    descriptions = []
    for row in case["rows"]:
        details = [f"a {len(row['prompt'])}-token prompt with {pluralize(row['generate'], 'new token')}"]
        if "cached" in row:
            details.append(f"with {pluralize(row['cached'], 'token')} already cached")
        if "options" in row:
            details.append(f"with {format_options(row['options'])}")
        if "joins" in row:
            details.append(f"joining at step {row['joins']}")
        if "leaves" in row:
            details.append(f"cancelled after {pluralize(row['leaves'], 'token')}")
        if "withdrawn" in row:
            details.append("cancelled before its first token")
        descriptions.append(", ".join(details))
    return f"The continuous batch had {pluralize(len(descriptions), 'request')}: {'; '.join(descriptions)}."
