"""Relations between what a model's files say and what they should. Repro scripts show them."""

from typing import Any

from llm_conformance.suites.shared.relations import same_setting


def absent_or_same(actual: Any, expected: Any) -> bool:
    return actual is None or actual == expected


def same_if_both(actual: Any, expected: Any) -> bool:
    return actual is None or expected is None or actual == expected


def present(actual: Any, expected: str) -> bool:
    return bool(actual)


def not_blank(actual: str | None, expected: str) -> bool:
    """Absent is as good as whole."""
    return actual is None or bool(actual.strip("\ufeff \t\r\n"))


def is_id(actual: Any, expected: str) -> bool:
    return type(actual) is int


def unset(actual: Any, expected: Any) -> bool:
    return not actual


def is_no_text(actual: Any, expected: str) -> bool:
    """A token's text stays a text where the vocabulary has no id for it."""
    return not isinstance(actual, str)


def all_in_ranges(actual: Any, expected: list[list[int]]) -> bool:
    ids = [] if actual is None else actual if isinstance(actual, list) else [actual]
    return all(type(id) is int and any(first <= id <= last for first, last in expected) for id in ids)


def has_row(actual: Any, rows: int) -> bool:
    return type(actual) is not int or actual < rows


def shares_one(actual: list[Any], expected: list[int]) -> bool:
    return any(id in actual for id in expected)


def none_of(actual: Any, expected: list[Any]) -> bool:
    return actual not in expected


def contains(actual: str, expected: str) -> bool:
    return expected in actual


def begins_with(actual: str, expected: str) -> bool:
    return actual.lstrip("\ufeff").startswith(expected)


def does_not_begin_with(actual: str | None, unwanted: str) -> bool:
    return not (actual or "").startswith(unwanted)


def lacks(actual: str, unwanted: str) -> bool:
    """Whitespace aside."""
    return "".join(unwanted.split()) not in "".join(actual.split())


def leads_into(actual: str, whole: str) -> bool:
    """A prompt ends where the answer begins, whitespace aside. It may open a block for thoughts."""
    return "".join(actual.split()).startswith("".join(whole.rpartition("Answer")[0].split()))


def first_begins_second(actual: list[Any], expected: str) -> bool:
    return actual[1][: len(actual[0])] == actual[0]


def same_words(actual: str, expected: str) -> bool:
    return actual.lower().split() == expected.lower().split()


def at_most(actual: float, expected: float) -> bool:
    return actual <= expected


def is_matrix(shape: list[int] | None, expected: str) -> bool:
    return shape is None or (len(shape) >= 2 and 0 not in shape)


def covers_numbers(actual: list[int], count: int) -> bool:
    return numbered_up_to(actual[:count], count)


def share_at_most(actual: dict[str, Any], most: float) -> bool:
    return actual["share"] <= most


def close(actual: float | None, expected: float | None) -> bool:
    return expected is None or (actual is not None and abs(actual - expected) <= 1e-4 * abs(expected))


def same_truth(actual: Any, expected: Any) -> bool:
    return actual is None or bool(actual) == bool(expected)


def numbered_up_to(actual: list[int], count: int) -> bool:
    return len(actual) == count and actual == list(range(count))


def packed_as_declared(actual: dict[str, bool], expected: str) -> bool:
    return (actual["packed"] or actual["narrow"]) if actual["declared"] else not actual["packed"]


def same_value(actual: Any, expected: Any) -> bool:
    """A GGUF rounds numbers to float32, and releases have their own names for the types of layer."""
    if isinstance(actual, float) and isinstance(expected, (int, float)):
        return abs(actual - expected) <= 1e-6 * abs(expected)
    return same_setting(actual, expected)


def same_sizes(shape: list[int] | None, expected: list[int]) -> bool:
    """Converters transpose some tensors, and drop sizes of one."""
    return shape is not None and sorted(set(shape) - {1}) == sorted(set(expected) - {1})


def same_rows(shape: list[int] | None, expected: list[int]) -> bool:
    return shape is not None and shape[:-1] == expected[:-1]


def same_width(shape: list[int] | None, expected: list[int]) -> bool:
    return shape is not None and shape[1:] == expected[1:]


def as_many_rows(shape: list[int], expected: list[int]) -> bool:
    return shape[0] >= expected[0]


def adapts(shape: list[int], adapted: list[int] | None) -> bool:
    """One side of a LoRA matrix is its rank, and the other is a side of the tensor that it changes."""
    return adapted is not None and any(size in adapted for size in shape)
