"""Inputs of the cache properties: splits of a prompt, and histories of a cache.

Both are drawn and shrunk as a plan, a list of (step, size). Tokens are dealt out afterwards and
never shrunk, because a prompt of one repeated token hides nearly every fault of a cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import FIRST_ORDINARY_ID, WINDOW
from llm_conformance.harness.api import Effort, FirstFailing, Generated, Settings, Source, unique

Plan = list[tuple[str, int]]
Steps = list[list[Any]]

ORDINARY_IDS = range(FIRST_ORDINARY_ID, 120)  # no twin has a special token among these
ALLOCATION = 256  # caches commonly grow by this many entries
SHRINK_CALLS = 150
LONGEST = 2 * ALLOCATION + 64


def tokens(start: int = 0) -> Iterator[int]:
    """Ids that differ from their neighbours, and from those at the same place in the next round."""
    size = len(ORDINARY_IDS)
    return (ORDINARY_IDS[(start + 37 * index + index // size) % size] for index in count())


def history_of(plan: Plan, start: int = 0, most: int = LONGEST) -> Steps:
    """The steps of a plan that can be taken, up to its last `extend`, with `most` tokens in all."""
    supply = islice(tokens(start), most)
    steps: Steps = []
    held, saved, others = 0, None, list[int]()
    for step, size in plan:
        value: Any = None
        if step == "extend" and (value := list(islice(supply, size))):
            held += len(value)
        elif step == "trim" and held:
            value = min(size, held)
            held -= value
        elif step == "reset" and held:
            held = 0
        elif step == "save" and held:
            saved = held
        elif step == "load" and saved:
            held = saved
        elif step == "fork" and held:
            others.append(held)
        elif step == "switch" and others:
            others.append(held)
            held = others.pop(0)
        else:
            continue
        steps.append([step, value])
    while steps and steps[-1][0] != "extend":
        steps.pop()
    return steps


def is_history(case: Any) -> bool:
    """Of a cache with one row, or a split."""
    return (
        isinstance(case, list) and not isinstance(case[0], int) and isinstance(as_steps(case)[0][1][0], int)
    )


def as_steps(case: list[Any]) -> Steps:
    """A split is a history in which every step extends."""
    return [item if isinstance(item[0], str) else ["extend", item] for item in case]


def plan_of(case: list[Any]) -> Plan:
    return [(step, len(value) if step == "extend" else value or 0) for step, value in as_steps(case)]


def extends(*sizes: int) -> Plan:
    return [("extend", size) for size in sizes]


def split(*sizes: int) -> list[list[int]]:
    return [chunk for _, chunk in history_of(extends(*sizes))]


def _smaller(plan: Plan) -> Iterator[Plan]:
    """Fewer steps first, then fewer tokens."""
    for width in sorted({len(plan) // 2, 2, 1} - {0}, reverse=True):
        for index in range(len(plan) - width, -1, -width if width > 2 else -1):
            yield plan[:index] + plan[index + width :]
    for index, (step, size) in enumerate(plan):
        before, after = plan[:index], plan[index + 1 :]
        if after and step == after[0][0] and size:
            yield [*before, (step, size + after[0][1]), *after[1:]]
    for index, (step, size) in enumerate(plan):
        for less in sorted({1, 2, size // 2, size - size // 8, size - 1}):
            if 0 < less < size:
                yield [*plan[:index], (step, less), *plan[index + 1 :]]
    # Faults at a window's edge need a number of tokens in all, which may as well come first.
    for index, (step, size) in enumerate(plan):
        if index and step == "extend" and size > 1:
            yield [("extend", plan[0][1] + size - 1), *plan[1:index], (step, 1), *plan[index + 1 :]]


@dataclass(frozen=True, eq=False)
class Cases(Source):
    """Fixed plans, and then plans that Hypothesis draws.

    Its shrinker takes twice our forward passes and ends no smaller (benchmarks/shrinkers.py), and it cannot
    start from a fixed plan, where most faults first show.
    """

    fixed: Sequence[Plan]
    plans: st.SearchStrategy[Plan]
    examples: int  # at default effort
    most: int  # tokens in a case
    only_chunks: bool = False

    def case(self, plan: Plan, start: int = 0) -> list[Any]:
        steps = history_of(plan, start, self.most)
        return [chunk for _, chunk in steps] if self.only_chunks else steps

    @property
    def strategy(self) -> st.SearchStrategy[list[Any]]:
        return st.builds(self.case, self.plans, st.integers(0, len(ORDINARY_IDS) - 1))

    def batches(self, options: Settings) -> Iterator[list[Any]]:
        yield unique(map(self.case, self.fixed))
        if self.examples:
            yield from Generated(self.strategy, self.examples).batches(options)

    def shrink(self, value: Any, first_failing: FirstFailing, options: Settings) -> Any:
        tried: list[Any] = [value, []]
        while True:
            for candidate in map(self.case, _smaller(plan_of(value))):
                if candidate not in tried and len(tried) < SHRINK_CALLS:
                    tried.append(candidate)
                    if first_failing([candidate]) is not None:
                        value = candidate
                        break
            else:
                return value


# Single steps and several tokens at once take different paths, and so do chunks longer than a window.
SIZES = st.just(1) | st.integers(2, 4) | st.integers(2, 2 * WINDOW + 2)
NEAR_ALLOCATION = st.integers(ALLOCATION - WINDOW, ALLOCATION + 2)


def _extends(effort: Effort) -> st.SearchStrategy[Plan]:
    chunk = st.builds(extends, SIZES)
    single_steps = st.integers(2, WINDOW + 2).map(lambda steps: extends(*[1] * steps))
    long = [st.builds(extends, NEAR_ALLOCATION)] if effort is Effort.NIGHTLY else []
    return st.sampled_from([chunk] * 9 + [single_steps] * 2 + long).flatmap(lambda strategy: strategy)


def _joined(parts: Sequence[Plan]) -> Plan:
    return [step for part in parts for step in part]


def one_pass(size: int) -> Cases:
    return Cases([extends(size)], st.nothing(), 0, size, only_chunks=True)


def splits(effort: Effort, examples: int, most: int) -> Cases:
    fixed = [extends(WINDOW + 3, WINDOW + 1), extends(3, *[1] * (WINDOW + 4))]
    if effort is not Effort.QUICK:
        fixed += [extends(1, 2, WINDOW - 3, 1, 2), extends(ALLOCATION - 1, 1, 1, 3)]
    plans = st.lists(_extends(effort), min_size=2, max_size=5).map(_joined)
    return Cases(fixed, plans, effort.pick(0, examples, examples), most, only_chunks=True)


def histories(
    effort: Effort, examples: int, most: int, kinds: Sequence[str], late_trims: bool = True
) -> Cases:
    """Each round is a few moves and then an extension, which is what shows their effect.

    A refused trim ends a history. So without `late_trims`, only the fixed cases trim past a window.
    """
    extend = _extends(effort)
    trim = SIZES.map(lambda size: [("trim", size)])
    moves = {
        "trim": [trim, trim, trim],
        "reset": [st.just([("reset", 0)])],
        "fork": [st.just([("fork", 0)]), st.just([("switch", 0)])],
        "save": [st.just([("save", 0)]), st.just([("load", 0)]), st.just([("save", 0), ("load", 0)])],
    }
    move = st.sampled_from([each for kind in kinds for each in moves.get(kind, [])]).flatmap(
        lambda each: each
    )
    round = st.tuples(st.lists(move, max_size=2).map(_joined), extend).map(_joined)
    plans = st.tuples(extend, st.lists(round, min_size=1, max_size=4).map(_joined)).map(_joined)
    return Cases(_each_move(effort, kinds), plans if late_trims else plans.map(_early_trims), examples, most)


def _early_trims(plan: Plan) -> Plan:
    fed = accumulate(size if step == "extend" else 0 for step, size in plan)
    return [move for move, total in zip(plan, fed, strict=True) if move[0] != "trim" or total <= WINDOW]


def _each_move(effort: Effort, kinds: Sequence[str]) -> list[Plan]:
    """Each move once inside the window and once past it, whatever the seed."""
    cut = [("trim", 2)] if "trim" in kinds else []
    uses = {
        "trim": [*cut, *extends(1, 2), *cut, *extends(3)],
        "reset": [("reset", 0), *extends(2, 1)],
        "fork": [("fork", 0), *extends(1), ("switch", 0), *extends(1), ("switch", 0), *extends(2)],
        "save": [("save", 0), *extends(1), ("load", 0), *extends(1, 2)],
    }
    plans = [extends(first, 1) + uses[kind] for first in (3, WINDOW + 2) for kind in kinds if kind in uses]
    if cut and "fork" in kinds:
        plans.append([*extends(4), ("fork", 0), *cut, *extends(1), ("switch", 0), *extends(1)])
    if cut and effort is not Effort.QUICK:
        plans.append([*extends(ALLOCATION + 1), *cut, *extends(3)])
    return plans


class Rollbacks(Cases):
    """Each trim undoes a part of the pass just before it, which is not the first."""

    def case(self, plan: Plan, start: int = 0) -> list[Any]:
        steps = history_of(plan, start, self.most)
        return [
            [step, min(value, len(steps[at - 1][1]) - 1) if step == "trim" else value]
            for at, (step, value) in enumerate(steps)
            if step == "extend" or (at > 1 and steps[at - 1][0] == "extend" and len(steps[at - 1][1]) > 1)
        ]


def rollbacks(examples: int, most: int) -> Cases:
    """Inside the window, across its edge and past it."""
    undone = [*extends(4), ("trim", 3), *extends(1, 3), ("trim", 1), *extends(2)]
    round = st.tuples(SIZES, st.integers(0, WINDOW + 2)).map(
        lambda sizes: [("extend", sum(sizes)), *[("trim", sizes[1])] * bool(sizes[1])]
    )
    plans = st.tuples(
        SIZES.map(extends), st.lists(round, min_size=1, max_size=4).map(_joined), SIZES.map(extends)
    )
    fixed = [extends(first) + undone for first in (2, WINDOW - 2, 2 * WINDOW + 1)]
    return Rollbacks(fixed, plans.map(_joined), examples, most)
