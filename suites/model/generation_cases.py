"""Inputs of `generate.steps`, and of the continuous batching claim of `cache.batch`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Effort, Generated, Given, Source
from llm_conformance.suites.model.histories import CACHE_GROWTH_STEP, varied_token_ids
from llm_conformance.suites.model.requests import (
    PROMPT_LENGTHS,
    TOKEN_OFFSETS,
    Case,
    GenerationCases,
    option_subset_strategy,
    smaller_sizes,
)


def sources_for_option_sets(
    option_sets: Collection[Case],
    fixed: Sequence[Case],
    case_strategy: st.SearchStrategy[Case],
    examples: int,
    smaller_cases: Callable[[Case], Iterator[Case]],
    effort: Effort,
) -> list[Source]:
    """A source of the fixed cases without options, one for each option set, and one of generated cases."""
    all_sets = [{}, *option_sets]
    sources: list[Source] = [Given([case | {"options": options} for case in fixed]) for options in all_sets]
    if effort is not Effort.QUICK:
        with_options = st.builds(
            lambda case, options: case | {"options": options}, case_strategy, st.sampled_from(all_sets)
        )
        sources.append(Generated(with_options, examples))
    shrink_results: list[tuple[Case, Case]] = []
    return [GenerationCases(source, smaller_cases, {"options": {}}, shrink_results) for source in sources]


def make_generation_case(rows: int, length: int, new_tokens: int, offset: int = 0) -> Case:
    """Each prompt repeats after five tokens, so that penalties and prompt lookup have an effect."""
    pool = list(islice(varied_token_ids(offset), 5 * rows))
    prompts = [[pool[5 * row + index % 5] for index in range(length)] for row in range(rows)]
    return {"prompts": prompts, "generate": new_tokens, "options": {}}


def traced_case(options: Case) -> Case:
    """The prompt's last two tokens occur earlier, and its last token alone occurs before that."""
    a, b, c, d, e = islice(varied_token_ids(), 5)
    drafts = options.keys() & {"assistant_model", "draft_model"}
    return {"prompts": [[b, e, a, b, c, d, e, a, b]], "generate": 12 if drafts else 5, "options": options}


def generation_sources(
    option_sets: Collection[Case], effort: Effort, examples: int, is_plain: bool
) -> list[Source]:
    fixed = [make_generation_case(1, 4, WINDOW + 1)]  # fills the sliding window while it generates
    if effort is not Effort.QUICK:
        fixed.append(make_generation_case(2, WINDOW + 3, 3))  # the prompts are longer than the window
    if is_plain and effort is not Effort.NIGHTLY:  # there is no window to fill
        fixed = [make_generation_case(len(fixed), 5, 5)]
    if effort is Effort.NIGHTLY:
        fixed.append(make_generation_case(1, CACHE_GROWTH_STEP - 2, 5))  # makes the cache reallocate
    strategy = st.builds(
        make_generation_case, st.integers(1, 2), PROMPT_LENGTHS, st.integers(1, WINDOW + 4), TOKEN_OFFSETS
    )
    return sources_for_option_sets(option_sets, fixed, strategy, examples, _smaller_generation_cases, effort)


def single_generation_source(case: Case) -> Source:
    """A source of one case, which shrinks like those of `generation_sources`."""
    return GenerationCases(Given([case]), _smaller_generation_cases, {"options": {}}, [])


def _smaller_generation_cases(case: Case) -> Iterator[Case]:
    rows, length, new_tokens = len(case["prompts"]), len(case["prompts"][0]), case["generate"]
    shapes = [(fewer, length, new_tokens) for fewer in smaller_sizes(rows)]
    shapes += [(rows, length, fewer) for fewer in smaller_sizes(new_tokens)]
    shapes += [(rows, shorter, new_tokens) for shorter in smaller_sizes(length)]
    shapes += [(rows, length + new_tokens - fewer, fewer) for fewer in smaller_sizes(new_tokens)]
    return (make_generation_case(*shape) | {"options": case["options"]} for shape in shapes if all(shape))


def _make_continuous_batch(plan: Sequence[Case], supported_keys: Collection[str], offset: int = 0) -> Case:
    """Every second prompt shares a prefix with the first, since the runtime may share their cache blocks.

    adapters/values.py explains the optional keys of a request: `joins`, `cached`, `leaves` and `withdrawn`.
    """
    ids, rows = varied_token_ids(offset), list[Case]()
    for index, row in enumerate(plan):
        prefix = rows[0]["prompt"][: row["length"] - 1] if index and index % 2 == 0 else []
        prompt = prefix + list(islice(ids, row["length"] - len(prefix)))
        limits = {"cached": row["length"] - 1, "leaves": row["generate"], "joins": 64, "withdrawn": 2}
        request: Case = {"prompt": prompt, "generate": row["generate"]}
        for key in supported_keys:
            if value := min(row.get(key, 0), limits[key]):
                request[key] = value
        if row.get("options"):
            request["options"] = row["options"]
        rows.append(request)
    return {"rows": rows, "options": {}}


def continuous_batch_sources(
    option_sets: Collection[Case],
    supported_keys: Collection[str],
    row_options: Mapping[str, Sequence[Any]],
    effort: Effort,
    examples: int,
) -> list[Source]:
    """Each request draws its `row_options` independently of the others."""
    fixed_plan: list[Case] = [
        {"length": WINDOW + 2, "generate": 6},
        {"length": 2, "generate": 2},
        {"length": WINDOW + 4, "generate": 3, "joins": 3, "cached": WINDOW + 1},
        {"length": 5, "generate": 6, "joins": 3, "cached": 2},
        {"length": 3, "generate": 5, "joins": 3, "leaves": 2},
        {"length": 4, "generate": 1, "joins": 3, "withdrawn": 2},
        {"length": 1, "generate": 1, "withdrawn": 1},
    ]
    own_options = {"options": option_subset_strategy(row_options)} if row_options else {}
    row_strategy = st.fixed_dictionaries(
        {"length": PROMPT_LENGTHS, "generate": st.integers(1, WINDOW), **own_options},
        optional={
            "joins": st.integers(1, WINDOW),
            "cached": PROMPT_LENGTHS,
            "leaves": st.integers(1, 4),
            "withdrawn": st.sampled_from([0, 0, 1, 2]),
        },
    )
    plan_strategy = st.lists(row_strategy, min_size=2, max_size=5)
    strategy = st.builds(_make_continuous_batch, plan_strategy, st.just(supported_keys), TOKEN_OFFSETS)

    def smaller_cases(case: Case) -> Iterator[Case]:
        rows = [{"length": len(row["prompt"])} | row for row in case["rows"]]
        plans = [rows[:index] + rows[index + 1 :] for index in reversed(range(len(rows)))]
        for index, row in enumerate(rows):
            for key in (*supported_keys, "generate", "length"):
                sizes = [size for size in smaller_sizes(row.get(key, 0)) if size or key in supported_keys]
                plans += [[*rows[:index], row | {key: size}, *rows[index + 1 :]] for size in sizes]
            for name in row.get("options", {}):
                fewer = {other: value for other, value in row["options"].items() if other != name}
                plans.append([*rows[:index], row | {"options": fewer}, *rows[index + 1 :]])
        for plan in filter(None, plans):
            yield _make_continuous_batch(plan, supported_keys) | {"options": case["options"]}

    fixed = [_make_continuous_batch(fixed_plan, supported_keys)]
    sources = sources_for_option_sets(option_sets, fixed, strategy, examples, smaller_cases, effort)
    if row_options:
        case = _make_continuous_batch(_plan_with_every_row_option(row_options), supported_keys)
        sources.append(GenerationCases(Given([case]), smaller_cases, {"options": {}}, []))
    return sources


def _plan_with_every_row_option(row_options: Mapping[str, Sequence[Any]]) -> list[Case]:
    """A row without options, one for each option, and one with the last value of all of them.

    The rows finish their prompts and leave the batch in another order than they entered it.
    """
    own = [{}, *({name: values[0]} for name, values in row_options.items())]
    own.append({name: values[-1] for name, values in row_options.items()})
    return [
        {
            "length": 1 + (3 + 5 * row) % 7,
            "generate": 3 + 2 * row % 3,
            "joins": 2 * (row % 2),
            "options": options,
        }
        for row, options in enumerate(own)
    ]
