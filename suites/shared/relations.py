"""Relations between what a tokenizer gave and what was expected. Repro scripts show them."""

import itertools
from collections.abc import Iterable
from typing import Any


def same_text(actual: str, expected: str | None) -> bool:
    """Runtimes differ in how many U+FFFD stand for bad bytes. With None, any text will do."""
    return expected is None or actual.replace("\ufffd", "") == expected.replace("\ufffd", "")


def below(actual: float, expected: float) -> bool:
    return actual < expected


def one_of(actual: Any, expected: list[Any]) -> bool:
    return actual in expected


def as_ranges(ids: Iterable[int]) -> list[list[int]]:
    """[first, last] of each run of consecutive ids."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return [[run[0][1], run[-1][1]] for run in runs]


def in_ranges(actual: int | None, expected: list[list[int]]) -> bool:
    return actual is not None and any(first <= actual <= last for first, last in expected)


def starts_with(actual: list[int], expected: list[int]) -> bool:
    return actual[: len(expected)] == expected


def at_least(actual: float, expected: float) -> bool:
    return actual >= expected


def each_at_least(actual: list[int], expected: list[int]) -> bool:
    return len(actual) == len(expected) and all(map(at_least, actual, expected))


def same_setting(actual: Any, expected: Any) -> bool:
    """An id may stand alone or in a list. Releases have their own names for the types of layer."""

    def plain(value: Any) -> list[Any]:
        members = value if isinstance(value, list) else [value]
        named = len(members) > 1 and isinstance(members[0], str)
        return [(members.index(each), "sliding" in each) for each in members] if named else members

    return plain(actual) == plain(expected)
