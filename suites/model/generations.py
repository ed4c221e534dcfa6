"""Inputs of `generate.steps`, and of the running batches of `cache.batch`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Effort, Generated, Given, Source
from llm_conformance.suites.model.histories import ALLOCATION, tokens
from llm_conformance.suites.model.requests import LENGTHS, STARTS, Case, Cases, fewer


def under_each(
    settings: Collection[Case],
    fixed: Sequence[Case],
    shapes: st.SearchStrategy[Case],
    examples: int,
    smaller: Callable[[Case], Iterator[Case]],
    effort: Effort,
) -> list[Source]:
    """The fixed cases with no options and with each set, a source for each, and then drawn ones."""
    every = [{}, *settings]
    sources: list[Source] = [Given([case | {"options": each} for case in fixed]) for each in every]
    if effort is not Effort.QUICK:
        drawn = st.builds(lambda case, each: case | {"options": each}, shapes, st.sampled_from(every))
        sources.append(Generated(drawn, examples))
    ends: list[tuple[Case, Case]] = []
    return [Cases(source, smaller, {"options": {}}, ends) for source in sources]


def generation(rows: int, length: int, generate: int, start: int = 0) -> Case:
    """Each prompt comes round again after five tokens, which gives penalties and prompt lookup work."""
    pool = list(islice(tokens(start), 5 * rows))
    prompts = [[pool[5 * row + at % 5] for at in range(length)] for row in range(rows)]
    return {"prompts": prompts, "generate": generate, "options": {}}


def generations(settings: Collection[Case], effort: Effort) -> list[Source]:
    """One fills a window as it generates. The other's prompts are past it."""
    fixed = [generation(1, 4, WINDOW + 1), generation(2, WINDOW + 3, 3)][: effort.pick(1, 2, 2)]
    if effort is Effort.NIGHTLY:  # and a third outgrows what a cache has allocated
        fixed.append(generation(1, ALLOCATION - 2, 5))
    shapes = st.builds(generation, st.integers(1, 2), LENGTHS, st.integers(1, WINDOW + 4), STARTS)
    return under_each(settings, fixed, shapes, 6, _smaller_generations, effort)


def only(case: Case) -> Source:
    """One generation, which shrinks as the others do."""
    return Cases(Given([case]), _smaller_generations, {"options": {}}, [])


def _smaller_generations(case: Case) -> Iterator[Case]:
    rows, length, generate = len(case["prompts"]), len(case["prompts"][0]), case["generate"]
    shapes = [(less, length, generate) for less in fewer(rows)]
    shapes += [(rows, length, less) for less in fewer(generate)]
    shapes += [(rows, less, generate) for less in fewer(length)]
    shapes += [(rows, length + generate - less, less) for less in fewer(generate)]
    return (generation(*shape) | {"options": case["options"]} for shape in shapes if all(shape))


def _arrivals(plan: Sequence[dict[str, int]], takes: Collection[str], start: int = 0) -> Case:
    """Every other prompt begins like the first, since a running batch may share their caches."""
    supply, rows = tokens(start), list[Case]()
    for at, row in enumerate(plan):
        shared = rows[0]["prompt"][: row["length"] - 1] if at and at % 2 == 0 else []
        most = {"cached": row["length"] - 1, "leaves": row["generate"], "joins": 64, "withdrawn": 2}
        more = {name: min(row.get(name, 0), most[name]) for name in takes}
        prompt = shared + list(islice(supply, row["length"] - len(shared)))
        rows.append({"prompt": prompt, "generate": row["generate"]} | {k: v for k, v in more.items() if v})
    return {"rows": rows, "options": {}}


def arrivals(settings: Collection[Case], takes: Collection[str], effort: Effort) -> list[Source]:
    plan = [
        {"length": WINDOW + 2, "generate": 6},
        {"length": 2, "generate": 2},
        {"length": WINDOW + 4, "generate": 3, "joins": 3, "cached": WINDOW + 1},
        {"length": 5, "generate": 6, "joins": 3, "cached": 2},
        {"length": 3, "generate": 5, "joins": 3, "leaves": 2},
        {"length": 4, "generate": 1, "joins": 3, "withdrawn": 2},
        {"length": 1, "generate": 1, "withdrawn": 1},
    ]
    row = st.fixed_dictionaries(
        {"length": LENGTHS, "generate": st.integers(1, WINDOW)},
        optional={
            "joins": st.integers(1, WINDOW),
            "cached": LENGTHS,
            "leaves": st.integers(1, 4),
            "withdrawn": st.sampled_from([0, 0, 1, 2]),
        },
    )
    shapes = st.builds(_arrivals, st.lists(row, min_size=2, max_size=5), st.just(takes), STARTS)

    def smaller(case: Case) -> Iterator[Case]:
        rows = [{"length": len(row["prompt"])} | row for row in case["rows"]]
        plans = [rows[:at] + rows[at + 1 :] for at in reversed(range(len(rows)))]
        for at, row in enumerate(rows):
            for name in [each for each in (*takes, "generate", "length") if each in row]:
                less = [each for each in fewer(row[name]) if each or name in takes]
                plans += [[*rows[:at], row | {name: each}, *rows[at + 1 :]] for each in less]
        return (_arrivals(each, takes) | {"options": case["options"]} for each in plans if each)

    return under_each(settings, [_arrivals(plan, takes)], shapes, 6, smaller, effort)
