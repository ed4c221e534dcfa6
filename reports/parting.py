"""Where two texts or id lists part, with their tokens spelled out."""

import json
from collections.abc import Mapping
from itertools import takewhile
from operator import eq
from typing import Any

from llm_conformance.reports.text import shortened

MOST_IDS = 6
MOST_CHARACTERS = 40


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(id) is int for id in value)


def comparable(expected: Any, actual: Any) -> bool:
    return (is_ids(expected) and is_ids(actual)) or (isinstance(expected, str) and isinstance(actual, str))


def shared(one: Any, other: Any) -> int:
    """How many items both begin with."""
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def middles(expected: Any, actual: Any) -> tuple[int, Any, Any]:
    """How much both begin with, and each without what both begin and end with."""
    start = shared(expected, actual)
    end = shared(expected[start:][::-1], actual[start:][::-1])
    return start, expected[start : len(expected) - end], actual[start : len(actual) - end]


def spelled(value: Any, pieces: Mapping[str, str]) -> str:
    """A value in a few words. Ids are followed by their tokens."""
    ids = [value] if type(value) is int else value
    if not (ids and is_ids(ids) and all(str(id) in pieces for id in ids[:MOST_IDS])):
        return shortened(json.dumps(value, ensure_ascii=False, default=str), 3 * MOST_CHARACTERS)
    more = ", ..." * (len(ids) > MOST_IDS)
    numbers = ", ".join(map(str, ids[:MOST_IDS])) + more
    tokens = " ".join(json.dumps(pieces[str(id)], ensure_ascii=False) for id in ids[:MOST_IDS])
    return f"{numbers if type(value) is int else f'[{numbers}]'} ({tokens})"


def is_long(value: Any) -> bool:
    return len(value) > (MOST_CHARACTERS if isinstance(value, str) else MOST_IDS)


def parting(expected: Any, actual: Any, pieces: Mapping[str, str]) -> str:
    """Empty unless they are two texts or id lists, and too long to take in at a glance."""
    if not (comparable(expected, actual) and expected != actual and any(map(is_long, (expected, actual)))):
        return ""
    start, *parts = middles(expected, actual)
    text = isinstance(expected, str)
    right, wrong = (spelled(each[:MOST_CHARACTERS], pieces) if each else "nothing" for each in parts)
    before = expected[max(start - (12 if text else 2), 0) : start]
    after = f", after {spelled(before, pieces)}" * bool(before)
    unit = "character" if text else "token"
    return f"They part at {unit} {start}{after}: {wrong} stands where {right} belongs."
