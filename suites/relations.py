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
