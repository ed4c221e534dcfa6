"""Inputs of `generate.stop`: what rows are made to say, and where each must end."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Traits
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Effort, Given, Source
from llm_conformance.suites.model.generations import under_each
from llm_conformance.suites.model.histories import tokens
from llm_conformance.suites.model.requests import Case, Cases, fewer

A, B, C, STOP, OTHER_STOP, *FIRST = islice(tokens(), 5 + 16)
WIDE = "é語😀"  # characters of two, three and four bytes


def ending(row: Case, strings: Sequence[str] = (), spell: Callable[[list[int]], bytes] = bytes) -> list[Any]:
    """The row's tokens, and each reason to end that comes with the last of them."""
    said = (row["says"] + row["says"][-1:] * row["limit"])[: row["limit"]]
    for end in range(1, len(said) + 1):
        stops = any(said[:end][-len(stop) :] == stop for stop in row["stops"])
        if stops or any(each.encode() in spell(said[:end]) for each in strings):
            return [said[:end], ["stop", *["length"] * (end == len(said))]]
    return [said, ["length"]]


def _case(rows: Sequence[tuple[list[int], int, list[list[int]]]], traits: Traits) -> Case:
    """Rows of (says, limit, stops), as far as the operation can tell them apart."""
    speeches = []
    for first, row in zip(FIRST, rows, strict=False):
        says, (_, limit, stops) = row[0], row if traits["per_row"] else rows[0]
        stops = stops if traits["stops_on_runs"] else [stop[-1:] for stop in stops]
        # A stop token in a prompt ends nothing, and prompt lookup drafts it with what follows.
        speeches.append({"prompt": [first, A, STOP, B, STOP], "says": says, "limit": limit, "stops": stops})
    return {"rows": speeches, "options": {}}


def speeches(traits: Traits, effort: Effort, most_rows: int) -> list[Source]:
    both, runs = [[STOP], [OTHER_STOP]], [[A, A, B], [A, B, C, A], [B, C]]
    fixed = [
        # At the first token, in the middle, at the limit and never. After its stop a row would go on.
        [([STOP, A], 5, both), ([A, OTHER_STOP, B], 4, both), ([B, A, B, A, STOP], 5, both), ([C], 3, both)],
        [([A, STOP, B], 6, both), ([A, B, C, OTHER_STOP, STOP], 6, [[OTHER_STOP]])],  # all end early
        [([STOP, A], 3, both)],
        [([A], 1, both)],
    ]
    if traits["stops_on_runs"]:  # after a false start, and within a longer one
        fixed.append([([A, A, A, B, C], 6, runs), ([A, B, C, C], 6, runs), ([A, B, A, C], 5, runs)])
    token = st.sampled_from([A, B, C, STOP, OTHER_STOP])
    stops = st.lists(st.lists(token, min_size=1, max_size=3), min_size=1, max_size=2)
    row = st.tuples(st.lists(token, min_size=1, max_size=6), st.integers(1, 6), stops)
    shapes = st.lists(row, min_size=1, max_size=most_rows).map(lambda drawn: _case(drawn, traits))
    cases = [
        _case(rows[at : at + most_rows], traits) for rows in fixed for at in range(0, len(rows), most_rows)
    ]
    return under_each(
        traits["options"], cases, shapes, 8, lambda case: smaller(case, traits["per_row"]), effort
    )


def smaller(case: Case, per_row: bool = False) -> Iterator[Case]:
    rows, strings = case["rows"], case.get("stop_strings", [])
    yield from (case | {"rows": [row]} for row in rows)
    yield from (case | {"rows": rows[:at] + rows[at + 1 :]} for at in range(len(rows)) if rows[1:])
    yield from (case | {"stop_strings": [each]} for each in strings if rows[1:] == [])
    for at, row in enumerate(rows):
        says, stops = row["says"], row["stops"]
        changes: list[Case] = [{"says": says[:cut] + says[cut + 1 :]} for cut in range(len(says)) if says[1:]]
        shared: list[Case] = [{"limit": less} for less in fewer(row["limit"]) if less]
        shared += [{"stops": [stop]} for stop in stops]
        for change in changes + shared * per_row:
            yield case | {"rows": [*rows[:at], row | change, *rows[at + 1 :]]}
        for change in shared * (not per_row and not at):
            yield case | {"rows": [each | change for each in rows]}


def with_stop_strings(vocabulary: Vocabulary, traits: Traits, effort: Effort) -> list[Source]:
    """A stop string in each place that it can have. There is one list, since each can take seconds."""
    plain = (id for id, text in vocabulary.words.items() if re.fullmatch(" [a-z]{5,6}", text))
    words = list({vocabulary.words[id][1:3]: id for id in islice(plain, 2000)}.values())
    if len(words) < 9 + len(FIRST):
        raise Unsupported("the vocabulary has too few plain words to make stop strings of")
    a, b, c, d, e, f, g, filler, stop, *firsts = words
    text = vocabulary.words
    spelled = [each.encode() for each in WIDE if set(each.encode()) <= set(vocabulary.byte_ids)]
    wide = [[vocabulary.byte_ids[byte] for byte in each] for each in spelled]
    strings = [text[a], text[b][2:-1], text[c][3:] + text[d][:3], text[e] * 2 + text[f], text[g] + "#", *WIDE]
    scripts = [[filler, a], [b], [c, d], [d, c, filler, d], [e, e, e, f], [e, f, g], [filler, stop], *wide]

    def case(said: Sequence[Sequence[Any]], limit: int = 6) -> Case:
        """A prompt holds a stop string too, and ends where none could begin."""
        rows = [
            {"prompt": [first, a, c, d, filler], "says": [*says, filler], "limit": limit, "stops": [[stop]]}
            for first, says in zip(firsts, said, strict=False)
        ]
        return {"rows": rows, "stop_strings": strings, "options": {}}

    piece = st.sampled_from([[id] for id in (a, b, c, d, e, f, g, filler)] + wide)
    script = st.lists(piece, min_size=1, max_size=5).map(
        lambda pieces: [id for each in pieces for id in each]
    )
    shapes = st.builds(case, st.lists(script, min_size=1, max_size=3), st.integers(1, 8))
    return under_each([], [case(scripts)], shapes, 3, smaller, effort) + [
        Cases(Given([case(scripts[:2]) | {"options": each}]), smaller, {"options": {}}, [])
        for each in traits["options"]
    ]
