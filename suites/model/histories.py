"""Inputs of `cache.prefix` and `cache.history`.

A split is a prompt divided into chunks. A history is a list of [step, value] operations on a cache. Both are
generated and shrunk as a plan, a list of (step, size). Token ids are filled in afterwards and never shrunk,
because a prompt of one repeated token hides nearly every cache bug.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import FIRST_ORDINARY_ID, WINDOW
from llm_conformance.harness.api import (
    Effort,
    FindFirstFailingInput,
    Generated,
    Settings,
    Source,
    without_duplicates,
)

Plan = list[tuple[str, int]]
History = list[list[Any]]

ORDINARY_IDS = range(FIRST_ORDINARY_ID, 120)  # no twin has a special token among these
CACHE_GROWTH_STEP = 256  # caches commonly allocate this many entries at a time
MAX_SHRINK_CALLS = 150
MAX_CASE_TOKENS = 2 * CACHE_GROWTH_STEP + 64


def varied_token_ids(offset: int = 0) -> Iterator[int]:
    """Endless ids. Neighbours differ, and each cycle through the vocabulary is shifted by one."""
    size = len(ORDINARY_IDS)
    return (ORDINARY_IDS[(offset + 37 * index + index // size) % size] for index in count())


def history_from_plan(plan: Plan, offset: int = 0, max_tokens: int = MAX_CASE_TOKENS) -> History:
    """Fills in token ids. Skips impossible steps, and those after the last `extend`."""
    ids = islice(varied_token_ids(offset), max_tokens)
    steps: History = []
    length, saved_length, fork_lengths = 0, None, list[int]()
    for step, size in plan:
        value: Any = None
        if step == "extend" and (value := list(islice(ids, size))):
            length += len(value)
        elif step == "trim" and length:
            value = min(size, length)
            length -= value
        elif step == "reset" and length:
            length = 0
        elif step == "save" and length:
            saved_length = length
        elif step == "load" and saved_length:
            length = saved_length
        elif step == "fork" and length:
            fork_lengths.append(length)
        elif step == "switch" and fork_lengths:
            fork_lengths.append(length)
            length = fork_lengths.pop(0)
        else:
            continue
        steps.append([step, value])
    while steps and steps[-1][0] != "extend":
        steps.pop()
    return steps


def is_single_row_history(case: Any) -> bool:
    """True for a split or a history of one sequence, and false for the history of a batch."""
    if not isinstance(case, list) or isinstance(case[0], int):
        return False
    _, first_value = as_history(case)[0]
    return isinstance(first_value[0], int)


def as_history(case: list[Any]) -> History:
    """Turns a split into a history in which every step is an `extend`. A history is left as it is."""
    return [item if isinstance(item[0], str) else ["extend", item] for item in case]


def plan_from_history(case: list[Any]) -> Plan:
    return [(step, len(value) if step == "extend" else value or 0) for step, value in as_history(case)]


def extend_steps(*sizes: int) -> Plan:
    return [("extend", size) for size in sizes]


def token_chunks(*sizes: int) -> list[list[int]]:
    return [chunk for _, chunk in history_from_plan(extend_steps(*sizes))]


def _smaller_plans(plan: Plan) -> Iterator[Plan]:
    """Yields plans with fewer steps first, then plans with fewer tokens."""
    for width in sorted({len(plan) // 2, 2, 1} - {0}, reverse=True):
        for index in range(len(plan) - width, -1, -width if width > 2 else -1):
            yield plan[:index] + plan[index + width :]
    for index, (step, size) in enumerate(plan):
        before, after = plan[:index], plan[index + 1 :]
        if after and step == after[0][0] and size:
            yield [*before, (step, size + after[0][1]), *after[1:]]
    for index, (step, size) in enumerate(plan):
        for smaller in sorted({1, 2, size // 2, size - size // 8, size - 1}):
            if 0 < smaller < size:
                yield [*plan[:index], (step, smaller), *plan[index + 1 :]]
    # A bug at the edge of a sliding window needs a total length, so move tokens into the first chunk.
    for index, (step, size) in enumerate(plan):
        if index and step == "extend" and size > 1:
            yield [("extend", plan[0][1] + size - 1), *plan[1:index], (step, 1), *plan[index + 1 :]]


@dataclass(frozen=True, eq=False)
class HistoryCases(Source):
    """Fixed plans, followed by plans that Hypothesis generates.

    It has its own shrinker. Hypothesis's needs twice as many forward passes for a result that is no smaller
    (benchmarks/shrinkers.py), and cannot start from a fixed plan, where most faults first appear.
    """

    fixed_plans: Sequence[Plan]
    plan_strategy: st.SearchStrategy[Plan]
    examples: int  # at default effort
    max_tokens: int
    chunks_only: bool = False  # the cases are splits

    def build_case(self, plan: Plan, offset: int = 0) -> list[Any]:
        steps = history_from_plan(plan, offset, self.max_tokens)
        return [chunk for _, chunk in steps] if self.chunks_only else steps

    @property
    def strategy(self) -> st.SearchStrategy[list[Any]]:
        return st.builds(self.build_case, self.plan_strategy, st.integers(0, len(ORDINARY_IDS) - 1))

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        """Groups of test cases. Each case is a sequence of operations on one cache."""
        yield without_duplicates(map(self.build_case, self.fixed_plans))
        if self.examples:
            yield from Generated(self.strategy, self.examples).input_batches(options)

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        tried: list[Any] = [value, []]
        while True:
            for candidate in map(self.build_case, _smaller_plans(plan_from_history(value))):
                if candidate not in tried and len(tried) < MAX_SHRINK_CALLS:
                    tried.append(candidate)
                    if first_failing([candidate]) is not None:
                        value = candidate
                        break
            else:
                return value


# Single tokens, several tokens at once, and chunks longer than the window take different code paths.
CHUNK_SIZES = st.just(1) | st.integers(2, 4) | st.integers(2, 2 * WINDOW + 2)
SIZES_NEAR_GROWTH_STEP = st.integers(CACHE_GROWTH_STEP - WINDOW, CACHE_GROWTH_STEP + 2)


def _extend_strategy(effort: Effort) -> st.SearchStrategy[Plan]:
    chunk = st.builds(extend_steps, CHUNK_SIZES)
    single_steps = st.integers(2, WINDOW + 2).map(lambda steps: extend_steps(*[1] * steps))
    long = [st.builds(extend_steps, SIZES_NEAR_GROWTH_STEP)] if effort is Effort.NIGHTLY else []
    return st.sampled_from([chunk] * 9 + [single_steps] * 2 + long).flatmap(lambda strategy: strategy)


def _join_plans(parts: Sequence[Plan]) -> Plan:
    return [step for part in parts for step in part]


def single_pass_case(size: int) -> HistoryCases:
    return HistoryCases([extend_steps(size)], st.nothing(), 0, size, chunks_only=True)


def prompt_split_cases(effort: Effort, examples: int, max_tokens: int) -> HistoryCases:
    fixed = [extend_steps(WINDOW + 3, WINDOW + 1), extend_steps(3, *[1] * (WINDOW + 4))]
    if effort is not Effort.QUICK:
        fixed += [extend_steps(1, 2, WINDOW - 3, 1, 2), extend_steps(CACHE_GROWTH_STEP - 1, 1, 1, 3)]
    plans = st.lists(_extend_strategy(effort), min_size=2, max_size=5).map(_join_plans)
    return HistoryCases(fixed, plans, effort.pick(0, examples, examples), max_tokens, chunks_only=True)


def cache_history_cases(
    effort: Effort, examples: int, max_tokens: int, step_names: Sequence[str], trim_past_window: bool = True
) -> HistoryCases:
    """Each round of a history is a few cache operations and then an `extend`, which shows their effect.

    A refused trim ends a history, so without `trim_past_window` only the fixed cases trim a full window.
    """
    extend = _extend_strategy(effort)
    trim = CHUNK_SIZES.map(lambda size: [("trim", size)])
    strategies = {
        "trim": [trim, trim, trim],
        "reset": [st.just([("reset", 0)])],
        "fork": [st.just([("fork", 0)]), st.just([("switch", 0)])],
        "save": [st.just([("save", 0)]), st.just([("load", 0)]), st.just([("save", 0), ("load", 0)])],
    }
    supported = [strategy for name in step_names for strategy in strategies.get(name, [])]
    operation = st.sampled_from(supported).flatmap(lambda strategy: strategy)
    one_round = st.tuples(st.lists(operation, max_size=2).map(_join_plans), extend).map(_join_plans)
    plans = st.tuples(extend, st.lists(one_round, min_size=1, max_size=4).map(_join_plans)).map(_join_plans)
    if not trim_past_window:
        plans = plans.map(_remove_trims_past_window)
    return HistoryCases(_fixed_history_plans(effort, step_names), plans, examples, max_tokens)


def _remove_trims_past_window(plan: Plan) -> Plan:
    totals = accumulate(size if step == "extend" else 0 for step, size in plan)
    return [item for item, total in zip(plan, totals, strict=True) if item[0] != "trim" or total <= WINDOW]


def _fixed_history_plans(effort: Effort, step_names: Sequence[str]) -> list[Plan]:
    """Plans that use each step once inside the sliding window and once past it, under any seed."""
    trim, fork, switch = ("trim", 2), ("fork", 0), ("switch", 0)
    uses = {
        "trim": [trim, *extend_steps(1, 2), trim, *extend_steps(3)],
        "reset": [("reset", 0), *extend_steps(2, 1)],
        "fork": [fork, *extend_steps(1), switch, *extend_steps(1), switch, *extend_steps(2)],
        "save": [("save", 0), *extend_steps(1), ("load", 0), *extend_steps(1, 2)],
    }
    plans = [
        extend_steps(first, 1) + uses[name]
        for first in (3, WINDOW + 2)
        for name in step_names
        if name in uses
    ]
    if "trim" in step_names and "fork" in step_names:
        plans.append([*extend_steps(4), fork, trim, *extend_steps(1), switch, *extend_steps(1)])
    if "trim" in step_names and effort is not Effort.QUICK:
        plans.append([*extend_steps(CACHE_GROWTH_STEP + 1), trim, *extend_steps(3)])
    return plans


class RollbackCases(HistoryCases):
    """Histories in which each trim undoes part of the pass just before it, but never of the first pass."""

    def build_case(self, plan: Plan, offset: int = 0) -> list[Any]:
        steps = history_from_plan(plan, offset, self.max_tokens)
        kept = []
        for index, (step, value) in enumerate(steps):
            previous_step, previous_value = steps[index - 1]
            if step == "extend":
                kept.append([step, value])
            elif index > 1 and previous_step == "extend" and len(previous_value) > 1:
                kept.append([step, min(value, len(previous_value) - 1)])
        return kept


def _extend_and_roll_back(sizes: tuple[int, int]) -> Plan:
    kept, rolled_back = sizes
    plan = extend_steps(kept + rolled_back)
    if rolled_back:
        plan.append(("trim", rolled_back))
    return plan


def rollback_cases(examples: int, max_tokens: int) -> HistoryCases:
    """The fixed cases roll back inside the sliding window, across its edge and past it."""
    rollbacks = [*extend_steps(4), ("trim", 3), *extend_steps(1, 3), ("trim", 1), *extend_steps(2)]
    fixed = [extend_steps(first) + rollbacks for first in (2, WINDOW - 2, 2 * WINDOW + 1)]
    one_round = st.tuples(CHUNK_SIZES, st.integers(0, WINDOW + 2)).map(_extend_and_roll_back)
    rounds = st.lists(one_round, min_size=1, max_size=4).map(_join_plans)
    plans = st.tuples(CHUNK_SIZES.map(extend_steps), rounds, CHUNK_SIZES.map(extend_steps))
    return RollbackCases(fixed, plans.map(_join_plans), examples, max_tokens)
