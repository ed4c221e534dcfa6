"""Inputs of `cache.batch`: histories of a cache with several rows.

They are drawn and shrunk as plans, which have sizes in place of tokens, as in histories.py.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Effort, Generated, Given, Source
from llm_conformance.suites.model.histories import ALLOCATION, SIZES, Steps, tokens
from llm_conformance.suites.model.requests import STARTS, fewer, smallest

Plan = list[tuple[str, Any]]
MOST_ROWS = 6


def history_of(plan: Plan, most: int, merges: bool, start: int = 0) -> Steps:
    """The steps that can be taken, up to the last that gives logits. An extend is [rows, size] in a plan.

    Where a runtime `merges`, that is how a batch begins.
    """
    supply, held, steps = tokens(start), list[int](), Steps()

    def dealt(size: int) -> list[int]:
        return list(islice(supply, size))

    for step, size in plan:
        value: Any
        if step == "extend" and (held or not merges) and max(held, default=0) + size[1] <= most:
            held = [count + size[1] for count in held or [0] * size[0]]
            value = [dealt(size[1]) for _ in held]
        elif step == "merge" and len(held + size) <= MOST_ROWS and max(map(sum, size)) <= most:
            held += map(sum, size)
            value = [list(map(dealt, chunks)) for chunks in size]
        elif step == "extract" and held and max(held) + size[1] <= most:
            value = [size[0] % len(held), dealt(size[1])]
        elif step in ("select", "reorder") and held:
            rows = [at % len(held) for at in size]
            value = sorted(set(rows)) if step == "select" else (rows * len(held))[: len(held)]
            held = [held[at] for at in value]
        elif step == "repeat" and 0 < len(held) * size <= MOST_ROWS:
            value, held = size, [count for count in held for _ in range(size)]
        elif step == "trim" and min(held, default=0) > 1:
            value = min(size, min(held) - 1)
            held = [count - value for count in held]
        else:
            continue
        steps.append([step, value])
    while steps and steps[-1][0] not in ("extend", "extract"):
        steps.pop()
    return steps


def plan_of(steps: Steps) -> Plan:
    sizes: dict[str, Any] = {
        "extend": lambda rows: [len(rows), len(rows[0])],
        "merge": lambda rows: [list(map(len, chunks)) for chunks in rows],
        "extract": lambda value: [value[0], len(value[1])],
    }
    return [(step, sizes[step](value) if step in sizes else value) for step, value in steps]


def _less(size: Any, least: int) -> Iterator[Any]:
    """A number, or a list of them at any depth, with one member less or smaller."""
    if isinstance(size, int):
        yield from (each for each in fewer(size) if each >= least)
        return
    for at in range(len(size)):
        yield from [size[:at] + size[at + 1 :]] * (len(size) > 1)
    for at, member in enumerate(size):
        yield from ([*size[:at], less, *size[at + 1 :]] for less in _less(member, least))


def _smaller(plan: Plan) -> Iterator[Plan]:
    yield from (plan[:at] + plan[at + 1 :] for at in reversed(range(len(plan))))
    for at, (step, size) in enumerate(plan):
        for less in _less(size, least=int(step not in ("select", "reorder"))):
            if step not in ("extend", "extract") or len(less) == 2:
                yield [*plan[:at], (step, less), *plan[at + 1 :]]


@dataclass(frozen=True, eq=False)
class Cases(Source):
    source: Source
    most: int  # tokens in a row

    def batches(self, options: Any) -> Iterator[list[Any]]:
        return ([case for case in batch if case] for batch in self.source.batches(options))

    def shrink(self, value: Any, first_failing: Any, options: Any) -> Any:
        def smaller(case: Steps) -> Iterator[Steps]:
            return filter(
                None, (history_of(plan, self.most, case[0][0] == "merge") for plan in _smaller(plan_of(case)))
            )

        return smallest(value, smaller, first_failing, calls=100)[-1]


def _fixed(kinds: Collection[str], effort: Effort) -> list[Plan]:
    """Each move inside the window, and after single steps have wrapped it. Then one step, and several."""
    one, several = ("extend", [3, 1]), ("extend", [3, 3])
    starts: list[Plan] = [[("extend", [3, 2])], [("extend", [3, WINDOW]), one, one]]
    if "merge" in kinds:
        starts = [[("merge", [[3], [1], [2]])], [("merge", [[WINDOW, 1, 1], [2], [WINDOW + 3]]), one]]
    moves: dict[str, Plan] = {
        "merge": [("merge", [[WINDOW + 1, 1], [4]])],
        "select": [("select", [1, 2])],
        "reorder": [("reorder", [2, 0, 0])],
        "repeat": [("repeat", 2)],
        "extract": [("extract", [0, 1]), ("extract", [1, 3])],
        "trim": [several, ("trim", 2)],
    }
    plans = [[*start, *moves[kind], one, several] for start in starts for kind in kinds]
    if "merge" in kinds and effort is not Effort.QUICK:  # as it grows
        plans.append([("merge", [[ALLOCATION - 1], [2]]), one, one, ("merge", [[3]]), one])
    return plans


def _plans(kinds: Collection[str]) -> st.SearchStrategy[Plan]:
    row, extend = st.integers(0, MOST_ROWS - 1), st.tuples(st.integers(1, 3), SIZES).map(list)
    chunks = st.lists(SIZES | st.just(WINDOW), min_size=1, max_size=3)
    sizes: dict[str, st.SearchStrategy[Any]] = {
        "extend": extend,
        "merge": st.lists(chunks, min_size=1, max_size=3),
        "select": st.lists(row, min_size=1, max_size=3),
        "reorder": st.lists(row, min_size=2, max_size=MOST_ROWS),
        "repeat": st.integers(2, 3),
        "extract": st.tuples(row, SIZES).map(list),
        "trim": st.integers(1, 4),
    }

    def any_of(*names: str) -> st.SearchStrategy[tuple[str, Any]]:
        return st.one_of([st.tuples(st.just(name), sizes[name]) for name in names])

    rounds = st.lists(st.tuples(any_of(*kinds), any_of("extend")), min_size=1, max_size=3)
    first = any_of("merge" if "merge" in kinds else "extend")
    return st.builds(lambda one, rest: [one, *(step for each in rest for step in each)], first, rounds)


def batch_histories(effort: Effort, examples: int, most: int, kinds: Collection[str]) -> list[Source]:
    """Each fixed case is a source, so that a fault of one move does not stand for another's."""
    sources: list[Source] = [
        Given([history_of(plan, most, "merge" in kinds)]) for plan in _fixed(kinds, effort)
    ]
    if effort is not Effort.QUICK:
        sources.append(
            Generated(
                st.builds(history_of, _plans(kinds), st.just(most), st.just("merge" in kinds), STARTS),
                examples,
            )
        )
    return [Cases(source, most) for source in sources]
