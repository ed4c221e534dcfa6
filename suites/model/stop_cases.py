"""Inputs of `generate.stop`, and the point at which each row must stop.

A logits processor forces each row to generate the ids under its key `says`, and then to repeat the last one.
A row also has a token `limit`, and `stops`: the sequences of ids that end it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Traits
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Effort, Given, Source
from llm_conformance.suites.model.generation_cases import sources_for_option_sets
from llm_conformance.suites.model.histories import varied_token_ids
from llm_conformance.suites.model.requests import Case, GenerationCases, smaller_sizes

# A, B and C are ordinary ids. Each prompt of a batch starts with its own id, which identifies its row.
A, B, C, STOP_ID, SECOND_STOP_ID, *PROMPT_START_IDS = islice(varied_token_ids(), 5 + 16)
MULTIBYTE_CHARACTERS = "é語😀"  # of two, three and four bytes


def expected_completion(
    row: Case, stop_strings: Sequence[str] = (), to_bytes: Callable[[list[int]], bytes] = bytes
) -> tuple[list[int], list[str]]:
    """The ids that a row must return, and each finish_reason that is valid for the last of them."""
    forced = (row["says"] + row["says"][-1:] * row["limit"])[: row["limit"]]
    for end in range(1, len(forced) + 1):
        ids = forced[:end]
        at_stop_ids = any(ids[-len(stop) :] == stop for stop in row["stops"])
        if at_stop_ids or any(string.encode() in to_bytes(ids) for string in stop_strings):
            return ids, ["stop", "length"] if end == len(forced) else ["stop"]
    return forced, ["length"]


def _make_stop_token_case(plan: Sequence[tuple[list[int], int, list[list[int]]]], traits: Traits) -> Case:
    """Builds rows from (forced ids, limit, stops), reduced to what the operation supports."""
    rows = []
    for start_id, (forced_ids, limit, stops) in zip(PROMPT_START_IDS, plan, strict=False):
        if not traits["per_row"]:
            _, limit, stops = plan[0]
        if not traits["stops_on_runs"]:
            stops = [stop[-1:] for stop in stops]
        # A stop token in the prompt must not end the row. Prompt lookup drafts it with the ids after it.
        prompt = [start_id, A, STOP_ID, B, STOP_ID]
        rows.append({"prompt": prompt, "says": forced_ids, "limit": limit, "stops": stops})
    return {"rows": rows, "options": {}}


def stop_token_sources(traits: Traits, effort: Effort, max_rows: int, examples: int) -> list[Source]:
    both_stops = [[STOP_ID], [SECOND_STOP_ID]]
    fixed_plans = [
        # Rows stop at the first token, in the middle, at the limit, and never. Forced ids follow each stop.
        [
            ([STOP_ID, A], 5, both_stops),
            ([A, SECOND_STOP_ID, B], 4, both_stops),
            ([B, A, B, A, STOP_ID], 5, both_stops),
            ([C], 3, both_stops),
        ],
        # All rows stop before the limit.
        [([A, STOP_ID, B], 6, both_stops), ([A, B, C, SECOND_STOP_ID, STOP_ID], 6, [[SECOND_STOP_ID]])],
        [([STOP_ID, A], 3, both_stops)],
        [([A], 1, both_stops)],
    ]
    if traits["stops_on_runs"]:
        # A stop sequence after a partial match, one inside a longer stop sequence, and none.
        sequences = [[A, A, B], [A, B, C, A], [B, C]]
        fixed_plans.append(
            [([A, A, A, B, C], 6, sequences), ([A, B, C, C], 6, sequences), ([A, B, A, C], 5, sequences)]
        )
    fixed = [
        _make_stop_token_case(plan[start : start + max_rows], traits)
        for plan in fixed_plans
        for start in range(0, len(plan), max_rows)
    ]
    token = st.sampled_from([A, B, C, STOP_ID, SECOND_STOP_ID])
    stops = st.lists(st.lists(token, min_size=1, max_size=3), min_size=1, max_size=2)
    row = st.tuples(st.lists(token, min_size=1, max_size=6), st.integers(1, 6), stops)
    strategy = st.lists(row, min_size=1, max_size=max_rows).map(
        lambda plan: _make_stop_token_case(plan, traits)
    )
    smaller_cases = partial(_smaller_stop_cases, per_row=traits["per_row"])
    return sources_for_option_sets(traits["options"], fixed, strategy, examples, smaller_cases, effort)


def _smaller_stop_cases(case: Case, per_row: bool = False) -> Iterator[Case]:
    """Without `per_row`, all rows must keep the same limit and stops."""
    rows = case["rows"]
    yield from (case | {"rows": [row]} for row in rows)
    if len(rows) > 1:
        yield from (case | {"rows": rows[:index] + rows[index + 1 :]} for index in range(len(rows)))
    else:
        yield from (case | {"stop_strings": [string]} for string in case.get("stop_strings", []))
    for index, row in enumerate(rows):
        forced = row["says"]
        row_changes: list[Case] = []
        if len(forced) > 1:
            row_changes += [{"says": forced[:skip] + forced[skip + 1 :]} for skip in range(len(forced))]
        stop_changes: list[Case] = [{"limit": limit} for limit in smaller_sizes(row["limit"]) if limit]
        stop_changes += [{"stops": [stop]} for stop in row["stops"]]
        if per_row:
            row_changes += stop_changes
        for change in row_changes:
            yield case | {"rows": [*rows[:index], row | change, *rows[index + 1 :]]}
        if not per_row and index == 0:
            for change in stop_changes:
                yield case | {"rows": [other | change for other in rows]}


def stop_string_sources(vocabulary: Vocabulary, traits: Traits, effort: Effort) -> list[Source]:
    """Covers each way in which a stop string can align with tokens.

    Matching stop strings against a whole vocabulary can take seconds, so only one case asks for that.
    """
    text = vocabulary.utf8_tokens
    lowercase_ids = (id for id, word in text.items() if re.fullmatch(" [a-z]{5,6}", word))
    word_ids = list({text[id][1:3]: id for id in islice(lowercase_ids, 2000)}.values())
    if len(word_ids) < 9 + len(PROMPT_START_IDS):
        raise Unsupported("the vocabulary has too few lowercase words to build stop strings from")
    a, b, c, d, e, f, g, filler, stop_id, *start_ids = word_ids
    multibyte_ids = [
        [vocabulary.token_id_by_byte[byte] for byte in character.encode()]
        for character in MULTIBYTE_CHARACTERS
        if set(character.encode()) <= set(vocabulary.token_id_by_byte)
    ]
    stop_strings = [
        text[a],  # a whole token
        text[b][2:-1],  # inside a token
        text[c][3:] + text[d][:3],  # across two tokens
        text[e] * 2 + text[f],  # after a partial match
        text[g] + "#",  # never completed
        *MULTIBYTE_CHARACTERS,
    ]
    fixed_rows = [[filler, a], [b], [c, d], [d, c, filler, d], [e, e, e, f], [e, f, g], [filler, stop_id]]
    fixed_rows += multibyte_ids

    def make_case(forced_rows: Sequence[Sequence[Any]], limit: int = 6) -> Case:
        """Each prompt contains stop strings too, and ends with a word that cannot begin one."""
        rows = [
            {"prompt": [start, a, c, d, filler], "says": [*ids, filler], "limit": limit, "stops": [[stop_id]]}
            for start, ids in zip(start_ids, forced_rows, strict=False)
        ]
        return {"rows": rows, "stop_strings": stop_strings, "only_used_tokens": True, "options": {}}

    piece = st.sampled_from([[id] for id in (a, b, c, d, e, f, g, filler)] + multibyte_ids)
    forced_ids = st.lists(piece, min_size=1, max_size=5).map(
        lambda pieces: [id for ids in pieces for id in ids]
    )
    strategy = st.builds(make_case, st.lists(forced_ids, min_size=1, max_size=3), st.integers(1, 8))
    sources = sources_for_option_sets([], [make_case(fixed_rows)], strategy, 3, _smaller_stop_cases, effort)
    cases = [make_case(fixed_rows[:2]) | {"options": options} for options in traits["options"]]
    if effort is not Effort.QUICK:
        whole_vocabulary = {"stop_strings": [stop_strings[2], stop_strings[-1]], "only_used_tokens": False}
        cases.append(make_case(fixed_rows) | whole_vocabulary)
    return sources + [
        GenerationCases(Given([case]), _smaller_stop_cases, {"options": {}}, []) for case in cases
    ]
