"""The claim that each token attends to exactly the right tokens, given a runtime's masks and caches.

No model runs: keys and values are one-hot ids, so the output of attention shows which ids were visible. That
takes a fraction of a forward pass, and reaches masks that no text model asks for. These options change the
expected result, and all others must not:

    window, max_size    a token sees this many of the last positions, counting its own
    keep                the first `keep` positions take up part of the window for good
    chunk               it sees only its own chunk, and chunks start after the left padding
    overlay             "or" adds the next position, "and" hides the previous one, and "blocks" lets
                        positions 0 and 1, 2 and 3 and so on see each other
    right_padding       this many of the last positions are hidden
    sinks               a sink takes all of the attention
    cache="none"        only the first pass is made

With `batched`, rows have left padding and are reordered.
"""

from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, Generated, Sweep
from llm_conformance.suites.model.controls import CacheUnderTest
from llm_conformance.suites.model.histories import varied_token_ids
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.wording import describe_call, join_with_and

PADDING_ID = 0


def check_attention(check: Check, cache: CacheUnderTest) -> None:
    for operation in cache.twin.operations(Twin.attention):
        option_sets = cache.sample(operation.traits["options"])
        fixed = [
            make_case(options, *shape) for options in option_sets for shape in [([7, 3], 2, 3), ([2], 6, 1)]
        ]
        chunks = st.lists(st.integers(2, 8), min_size=1, max_size=3)
        cases = st.builds(
            make_case, st.sampled_from(option_sets), chunks, st.integers(0, 8), st.integers(0, 7)
        )
        check.that(
            "attention",
            operation,
            visible_ids,
            Sweep(fixed.copy),
            Generated(cases, 12),
            relation=same_except_padding,
            show=_first_difference,
            explain=_explain,
        )


def make_case(options: Case, chunks: Sequence[int], single_steps: int, padding: int) -> Case:
    """As in generation, two rows are prefilled in chunks and then fed one token at a time."""
    if "keep" in options:  # what a longer chunk sees of the kept positions is not defined
        chunks, single_steps = [2], single_steps + options["max_size"]
    sizes = chunks[:1] if options.get("cache") == "none" else [*chunks, *[1] * single_steps]
    ids = varied_token_ids()
    steps: list[Any] = [["extend", [list(islice(ids, size)) for _ in range(2)]] for size in sizes]
    if "batched" in options:
        padding = min(padding, sizes[0] - 1)
        steps[0][1][0][:padding] = [PADDING_ID] * padding
        if len(steps) > 2:
            steps.insert(-2, ["reorder", [1, 0]])
    return {"steps": steps, "options": options}


def visible_ids(case: Case) -> list[list[list[int] | None]]:
    """For each fed row, the ids that each of its tokens attends to. Padding may attend to anything."""
    rows: list[list[int]] = []
    results = []
    for step, value in case["steps"]:
        if step == "reorder":
            rows = [rows[index] for index in value]
            continue
        rows = [row + new for row, new in zip(rows or [[]] * len(value), value, strict=True)]
        for row in rows:
            queries = range(len(row) - len(value[0]), len(row))
            results.append([_ids_seen_from(row, query, case["options"]) for query in queries])
    return results


def _ids_seen_from(row: list[int], query: int, options: Case) -> list[int] | None:
    if row[query] == PADDING_ID:
        return None
    start, keep, chunk = row.count(PADDING_ID), options.get("keep", 0), options.get("chunk", len(row))
    window = options.get("window", options.get("max_size", len(row))) - keep
    positions = {
        key
        for key in range(query + 1)
        if (query - key < window or key < keep) and (key - start) // chunk == (query - start) // chunk
    }
    match options.get("overlay"):
        case "or":
            positions.add(query + 1)
        case "and":
            positions.discard(query - 1)
        case "blocks":
            positions.add(query ^ 1)
    end = 0 if "sinks" in options else len(row) - options.get("right_padding", 0)
    if end and not any(start <= key < end for key in positions):  # softmax over no keys is not defined
        return None
    return sorted({row[key] for key in positions if start <= key < end})


def same_except_padding(actual: list[Any], expected: list[Any]) -> bool:
    return list(map(len, actual)) == list(map(len, expected)) and all(
        ids is None or seen == ids
        for row, expected_row in zip(actual, expected, strict=True)
        for seen, ids in zip(row, expected_row, strict=True)
    )


def _first_difference(failure: Failure) -> tuple[Case, Case]:
    fed = [id for step, rows in failure.input["steps"] if step == "extend" for row in rows for id in row]
    actual, expected = ([ids for row in run for ids in row] for run in (failure.actual, failure.expected))
    for token, seen, ids in zip_longest(fed, actual, expected):
        if ids is not None and seen != ids:
            return {"token": token, "sees": ids}, {"token": token, "sees": seen}
    return {"token": None, "sees": len(expected)}, {"token": None, "sees": len(actual)}


def _explain(failure: Failure) -> str:
    steps = [
        f"feed {value}" if step == "extend" else f"reorder the rows to {value}"
        for step, value in failure.input["steps"]
    ]
    to_reproduce = f"To reproduce, with 0 as padding: {join_with_and(steps)}."
    if failure.raised:
        return f"{describe_call(failure)} fails: {str(failure.raised).rstrip('.')}. {to_reproduce}"
    expected, actual = failure.reported_values
    return (
        f"{describe_call(failure)} lets token {actual['token']} attend to {actual['sees']} instead of "
        f"{expected['sees']}. {to_reproduce}"
    )
