"""Functions that compare a runtime's result with the expected one. Repro scripts include their source."""

import itertools
from collections.abc import Iterable
from typing import Any


def same_text_ignoring_fffd(actual: str, expected: str | None) -> bool:
    """Runtimes differ in how many U+FFFD they give for invalid bytes. None accepts any text."""
    return expected is None or actual.replace("\ufffd", "") == expected.replace("\ufffd", "")


def is_below(actual: float, expected: float) -> bool:
    return actual < expected


def one_of(actual: Any, expected: list[Any]) -> bool:
    return actual in expected


def ids_as_ranges(ids: Iterable[int]) -> list[list[int]]:
    """[first, last] of each run of consecutive ids."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return [[run[0][1], run[-1][1]] for run in runs]


def id_in_ranges(actual: int | None, expected: list[list[int]]) -> bool:
    return actual is not None and any(first <= actual <= last for first, last in expected)


def starts_with(actual: list[int], expected: list[int]) -> bool:
    return actual[: len(expected)] == expected


def contains_each(actual: str, expected: list[str]) -> bool:
    return all(part in actual for part in expected)


def is_consistent_stream(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Only the last word may be held back until the stream ends, and incomplete bytes must not vanish."""
    finished_words = actual["text"].rstrip().rpartition(" ")[0].rstrip()
    return (
        actual["ids"] == expected["ids"]
        and actual["text"].endswith("\ufffd") == expected["incomplete"]
        and actual["streamed"] == actual["text"]
        and actual["before_flush"].startswith(finished_words)
    )


def at_least(actual: float, expected: float) -> bool:
    return actual >= expected


def each_at_least(actual: list[int], expected: list[int]) -> bool:
    return len(actual) == len(expected) and all(map(at_least, actual, expected))


def same_config_setting(actual: Any, expected: Any) -> bool:
    """A single id equals a list of that id. Lists of layer types are compared by their pattern, since
    releases name the types differently.
    """

    def canonical(value: Any) -> list[Any]:
        items = value if isinstance(value, list) else [value]
        if len(items) > 1 and isinstance(items[0], str):
            return [(items.index(layer_type), "sliding" in layer_type) for layer_type in items]
        return items

    return canonical(actual) == canonical(expected)
