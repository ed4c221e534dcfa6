"""Inputs of `cache.batch`: histories of a cache with several rows.

As in histories.py, they are generated and shrunk as plans, which have sizes in place of token ids.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Effort, Generated, Given, Source
from llm_conformance.suites.model.histories import CACHE_GROWTH_STEP, CHUNK_SIZES, History, varied_token_ids
from llm_conformance.suites.model.requests import TOKEN_OFFSETS, shrink_greedily, smaller_sizes

# The size of an `extend` is [rows, tokens], of an `extract` [row, tokens], and of a `merge` the chunk sizes
# of each new row. The other steps have the same value as in a history.
BatchPlan = list[tuple[str, Any]]
MAX_ROWS = 6


def batch_history_from_plan(
    plan: BatchPlan, max_tokens: int, starts_with_merge: bool, offset: int = 0
) -> History:
    """Fills in token ids. Skips impossible steps, and those after the last step that returns logits."""
    ids, lengths, steps = varied_token_ids(offset), list[int](), History()

    def take_ids(count: int) -> list[int]:
        return list(islice(ids, count))

    for step, size in plan:
        value: Any
        longest = max(lengths, default=0)
        if step == "extend" and (lengths or not starts_with_merge) and longest + size[1] <= max_tokens:
            lengths = [length + size[1] for length in lengths or [0] * size[0]]
            value = [take_ids(size[1]) for _ in lengths]
        elif step == "merge" and len(lengths + size) <= MAX_ROWS and max(map(sum, size)) <= max_tokens:
            lengths += map(sum, size)
            value = [list(map(take_ids, chunks)) for chunks in size]
        elif step == "extract" and lengths and longest + size[1] <= max_tokens:
            value = [size[0] % len(lengths), take_ids(size[1])]
        elif step in ("select", "reorder") and lengths:
            rows = [row % len(lengths) for row in size]
            value = sorted(set(rows)) if step == "select" else (rows * len(lengths))[: len(lengths)]
            lengths = [lengths[row] for row in value]
        elif step == "repeat" and 0 < len(lengths) * size <= MAX_ROWS:
            value, lengths = size, [length for length in lengths for _ in range(size)]
        elif step == "trim" and min(lengths, default=0) > 1:
            value = min(size, min(lengths) - 1)
            lengths = [length - value for length in lengths]
        else:
            continue
        steps.append([step, value])
    while steps and steps[-1][0] not in ("extend", "extract"):
        steps.pop()
    return steps


def plan_from_batch_history(steps: History) -> BatchPlan:
    to_size: dict[str, Any] = {
        "extend": lambda rows: [len(rows), len(rows[0])],
        "merge": lambda rows: [list(map(len, chunks)) for chunks in rows],
        "extract": lambda value: [value[0], len(value[1])],
    }
    return [(step, to_size[step](value) if step in to_size else value) for step, value in steps]


def _smaller_nested_sizes(size: Any, minimum: int) -> Iterator[Any]:
    """Yields a number or a nested list of numbers, with one element removed or reduced."""
    if isinstance(size, int):
        yield from (smaller for smaller in smaller_sizes(size) if smaller >= minimum)
        return
    if len(size) > 1:
        for index in range(len(size)):
            yield size[:index] + size[index + 1 :]
    for index, element in enumerate(size):
        for smaller in _smaller_nested_sizes(element, minimum):
            yield [*size[:index], smaller, *size[index + 1 :]]


def _smaller_batch_plans(plan: BatchPlan) -> Iterator[BatchPlan]:
    yield from (plan[:index] + plan[index + 1 :] for index in reversed(range(len(plan))))
    for index, (step, size) in enumerate(plan):
        for smaller in _smaller_nested_sizes(size, minimum=0 if step in ("select", "reorder") else 1):
            if step not in ("extend", "extract") or len(smaller) == 2:
                yield [*plan[:index], (step, smaller), *plan[index + 1 :]]


@dataclass(frozen=True, eq=False)
class BatchHistoryCases(Source):
    source: Source
    max_tokens: int  # in one row

    def input_batches(self, options: Any) -> Iterator[list[Any]]:
        return ([case for case in batch if case] for batch in self.source.input_batches(options))

    def shrink(self, value: Any, first_failing: Any, options: Any) -> Any:
        def smaller_histories(case: History) -> Iterator[History]:
            starts_with_merge = case[0][0] == "merge"
            for plan in _smaller_batch_plans(plan_from_batch_history(case)):
                if history := batch_history_from_plan(plan, self.max_tokens, starts_with_merge):
                    yield history

        return shrink_greedily(value, smaller_histories, first_failing, max_calls=100)[-1]


def _fixed_batch_plans(step_names: Collection[str], effort: Effort) -> list[BatchPlan]:
    """Plans that use each step inside the sliding window, and again after single tokens have rotated it.

    Each ends by feeding one token and then several.
    """
    one, several = ("extend", [3, 1]), ("extend", [3, 3])
    starts: list[BatchPlan] = [[("extend", [3, 2])], [("extend", [3, WINDOW]), one, one]]
    if "merge" in step_names:
        starts = [[("merge", [[3], [1], [2]])], [("merge", [[WINDOW, 1, 1], [2], [WINDOW + 3]]), one]]
    uses: dict[str, BatchPlan] = {
        "merge": [("merge", [[WINDOW + 1, 1], [4]])],
        "select": [("select", [1, 2])],
        "reorder": [("reorder", [2, 0, 0])],
        "repeat": [("repeat", 2)],
        "extract": [("extract", [0, 1]), ("extract", [1, 3])],
        "trim": [several, ("trim", 2)],
    }
    plans = [[*start, *uses[name], one, several] for start in starts for name in step_names]
    if "merge" in step_names and effort is not Effort.QUICK:  # merge just after the cache has reallocated
        plans.append([("merge", [[CACHE_GROWTH_STEP - 1], [2]]), one, one, ("merge", [[3]]), one])
    return plans


def _batch_plan_strategy(step_names: Collection[str]) -> st.SearchStrategy[BatchPlan]:
    row = st.integers(0, MAX_ROWS - 1)
    chunks = st.lists(CHUNK_SIZES | st.just(WINDOW), min_size=1, max_size=3)
    sizes: dict[str, st.SearchStrategy[Any]] = {
        "extend": st.tuples(st.integers(1, 3), CHUNK_SIZES).map(list),
        "merge": st.lists(chunks, min_size=1, max_size=3),
        "select": st.lists(row, min_size=1, max_size=3),
        "reorder": st.lists(row, min_size=2, max_size=MAX_ROWS),
        "repeat": st.integers(2, 3),
        "extract": st.tuples(row, CHUNK_SIZES).map(list),
        "trim": st.integers(1, 4),
    }

    def step_strategy(*names: str) -> st.SearchStrategy[tuple[str, Any]]:
        return st.one_of([st.tuples(st.just(name), sizes[name]) for name in names])

    rounds = st.lists(st.tuples(step_strategy(*step_names), step_strategy("extend")), min_size=1, max_size=3)
    first_step = step_strategy("merge" if "merge" in step_names else "extend")
    return st.builds(
        lambda first, rest: [first, *(step for pair in rest for step in pair)], first_step, rounds
    )


def batch_history_sources(
    effort: Effort, examples: int, max_tokens: int, step_names: Collection[str]
) -> list[Source]:
    """Each fixed case is a source of its own, so that a fault in one step does not hide one in another."""
    merges = "merge" in step_names
    sources: list[Source] = [
        Given([batch_history_from_plan(plan, max_tokens, merges)])
        for plan in _fixed_batch_plans(step_names, effort)
    ]
    if effort is not Effort.QUICK:
        plans = _batch_plan_strategy(step_names)
        cases = st.builds(batch_history_from_plan, plans, st.just(max_tokens), st.just(merges), TOKEN_OFFSETS)
        sources.append(Generated(cases, examples))
    return [BatchHistoryCases(source, max_tokens) for source in sources]
