"""Comparisons of an actual value in a model's files with the expected one. Repro scripts include them.

Where a comparison ignores `expected`, that value is only a description for reports.
"""

from typing import Any

from llm_conformance.suites.shared.relations import same_config_setting


def absent_or_equal(actual: Any, expected: Any) -> bool:
    return actual is None or actual == expected


def equal_if_both_set(actual: Any, expected: Any) -> bool:
    return actual is None or expected is None or actual == expected


def is_truthy(actual: Any, expected: str) -> bool:
    return bool(actual)


def is_falsy(actual: Any, expected: Any) -> bool:
    return not actual


def absent_or_not_blank(actual: str | None, expected: str) -> bool:
    return actual is None or bool(actual.strip("\ufeff \t\r\n"))


def is_integer(actual: Any, expected: str) -> bool:
    return type(actual) is int


def is_not_unknown_token(actual: Any, expected: str) -> bool:
    """Looking up a token's id returns the token's text if it is not in the vocabulary."""
    return not isinstance(actual, str)


def all_ids_in_ranges(actual: Any, expected: list[list[int]]) -> bool:
    if actual is None:
        return True
    ids = actual if isinstance(actual, list) else [actual]
    return all(type(id) is int and any(first <= id <= last for first, last in expected) for id in ids)


def has_row(actual: Any, rows: int) -> bool:
    """Whether an id is within an embedding of this many rows."""
    return type(actual) is not int or actual < rows


def contains_any(actual: list[Any], expected: list[int]) -> bool:
    return any(id in actual for id in expected)


def is_none_of(actual: Any, forbidden: list[Any]) -> bool:
    return actual not in forbidden


def contains(actual: str, expected: str) -> bool:
    return expected in actual


def starts_with(actual: str, expected: str) -> bool:
    return actual.lstrip("\ufeff").startswith(expected)


def does_not_start_with(actual: str | None, forbidden: str) -> bool:
    return not (actual or "").startswith(forbidden)


def does_not_contain(actual: str, forbidden: str) -> bool:
    """Whether the text does not contain `forbidden`, ignoring whitespace."""
    return "".join(forbidden.split()) not in "".join(actual.split())


def prompt_has_full_assistant_header(prompt: str, finished_chat: str) -> bool:
    """Ignores whitespace. The prompt may have more after that text, such as an opening <think>."""
    return "".join(prompt.split()).startswith("".join(finished_chat.rpartition("Answer")[0].split()))


def first_is_prefix_of_second(actual: list[Any], expected: str) -> bool:
    first, second = actual
    return second[: len(first)] == first


def same_words_ignoring_case(actual: str, expected: str) -> bool:
    return actual.lower().split() == expected.lower().split()


def at_most(actual: float, limit: float) -> bool:
    return actual <= limit


def shape_is_absent_or_matrix(shape: list[int] | None, expected: str) -> bool:
    return shape is None or (len(shape) >= 2 and 0 not in shape)


def has_exactly_layers(layers: list[int], count: int) -> bool:
    return len(layers) == count and layers == list(range(count))


def has_at_least_layers(layers: list[int], count: int) -> bool:
    return has_exactly_layers(layers[:count], count)


def split_token_fraction_at_most(actual: dict[str, Any], limit: float) -> bool:
    return actual["share"] <= limit


def approximately_equal(actual: float | None, expected: float | None) -> bool:
    return expected is None or (actual is not None and abs(actual - expected) <= 1e-4 * abs(expected))


def absent_or_same_boolean(actual: Any, expected: Any) -> bool:
    return actual is None or bool(actual) == bool(expected)


def quantized_as_declared(actual: dict[str, bool], expected: str) -> bool:
    """The key "packed" means that the weights are quantized, and "narrow" that they may be."""
    return (actual["packed"] or actual["narrow"]) if actual["declared"] else not actual["packed"]


def same_config_value(actual: Any, expected: Any) -> bool:
    """Allows for a GGUF's rounding to float32, and for releases that name layer types differently."""
    if isinstance(actual, float) and isinstance(expected, (int, float)):
        return abs(actual - expected) <= 1e-6 * abs(expected)
    return same_config_setting(actual, expected)


def same_dimensions(shape: list[int] | None, expected: list[int]) -> bool:
    """In any order, because converters transpose some tensors and drop dimensions of size 1."""
    return shape is not None and sorted(set(shape) - {1}) == sorted(set(expected) - {1})


def same_except_last_dimension(shape: list[int] | None, expected: list[int]) -> bool:
    return shape is not None and shape[:-1] == expected[:-1]


def same_except_row_count(shape: list[int] | None, expected: list[int]) -> bool:
    return shape is not None and shape[1:] == expected[1:]


def at_least_as_many_rows(shape: list[int], expected: list[int]) -> bool:
    return shape[0] >= expected[0]


def lora_fits_target(shape: list[int], target_shape: list[int] | None) -> bool:
    """One dimension of a LoRA matrix is its rank. The other must be a dimension of the target tensor."""
    return target_shape is not None and any(size in target_shape for size in shape)


def some_row_differs(actual: dict[str, Any], tolerance: float) -> bool:
    """Whether the largest distance between a weight's rows and the base model's is NaN or above
    `tolerance`.
    """
    return not actual["row_distance"] <= tolerance
