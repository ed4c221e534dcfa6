"""Describes where an expected and an actual value differ."""

import json
from collections.abc import Mapping
from itertools import takewhile
from operator import eq
from typing import Any

from llm_conformance.reports.text import truncate_with_ellipsis

MAX_IDS_SHOWN = 6
MAX_CHARACTERS_SHOWN = 40


def is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(id) is int for id in value)


def are_both_texts_or_id_lists(expected: Any, actual: Any) -> bool:
    """Whether both are texts, or both are id lists."""
    return (is_token_id_list(expected) and is_token_id_list(actual)) or (
        isinstance(expected, str) and isinstance(actual, str)
    )


def common_prefix_length(first: Any, second: Any) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def strip_common_prefix_and_suffix(expected: Any, actual: Any) -> tuple[int, Any, Any]:
    """The length of the common prefix, and both values without their common prefix and suffix."""
    start = common_prefix_length(expected, actual)
    end = common_prefix_length(expected[start:][::-1], actual[start:][::-1])
    return start, expected[start : len(expected) - end], actual[start : len(actual) - end]


def format_value_briefly(value: Any, pieces: Mapping[str, str]) -> str:
    """A short form of a value for use in a sentence. Token ids are followed by their text."""
    ids = [value] if type(value) is int else value
    if not (ids and is_token_id_list(ids) and all(str(id) in pieces for id in ids[:MAX_IDS_SHOWN])):
        return truncate_with_ellipsis(
            json.dumps(value, ensure_ascii=False, default=str), 3 * MAX_CHARACTERS_SHOWN
        )
    numbers = ", ".join(map(str, ids[:MAX_IDS_SHOWN]))
    if len(ids) > MAX_IDS_SHOWN:
        numbers += ", ..."
    tokens = " ".join(json.dumps(pieces[str(id)], ensure_ascii=False) for id in ids[:MAX_IDS_SHOWN])
    return f"{numbers} ({tokens})" if type(value) is int else f"[{numbers}] ({tokens})"


def is_too_long_to_show_whole(value: Any) -> bool:
    return len(value) > (MAX_CHARACTERS_SHOWN if isinstance(value, str) else MAX_IDS_SHOWN)


def describe_first_difference(expected: Any, actual: Any, pieces: Mapping[str, str]) -> str:
    """A sentence on the first difference between two texts or id lists. Empty if both are short."""
    if not (
        are_both_texts_or_id_lists(expected, actual)
        and expected != actual
        and any(map(is_too_long_to_show_whole, (expected, actual)))
    ):
        return ""
    start, expected_part, actual_part = strip_common_prefix_and_suffix(expected, actual)
    unit, whole, context_length = (
        ("character", "text", 12) if isinstance(expected, str) else ("token", "ids", 2)
    )
    where = f"First difference at {unit} {start}"
    if context := expected[max(start - context_length, 0) : start]:
        where += f", after {format_value_briefly(context, pieces)}"
    wanted, got = (
        format_value_briefly(part[:MAX_CHARACTERS_SHOWN], pieces) for part in (expected_part, actual_part)
    )
    if start == len(actual):
        return f"{where}: expected {wanted}, got the end of the {whole}."
    if not actual_part:
        return f"{where}: {wanted} is missing."
    if not expected_part:
        return f"{where}: got an extra {got}."
    return f"{where}: expected {wanted}, got {got}."


def describe_nested_difference(expected: Any, actual: Any, path: str = "") -> str:
    """A sentence on the first item in which two dicts or lists differ. Empty if they cannot be paired."""
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        items = [(f"{path}[{json.dumps(key)}]", expected[key], actual[key]) for key in expected]
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        items = [(f"{path}[{index}]", item, actual[index]) for index, item in enumerate(expected)]
    elif path:
        got, wanted = format_value_briefly(actual, {}), format_value_briefly(expected, {})
        return f"Item {path} of the result is {got}, and should be {wanted}."
    else:
        return ""
    return next(
        (describe_nested_difference(wanted, got, at) for at, wanted, got in items if wanted != got), ""
    )


def expected_and_actual_if_readable(expected: Any, actual: Any, pieces: Mapping[str, str]) -> dict[str, Any]:
    """Both values by name if a reader can compare them unaided: two different texts, or two lists of tokens.

    Other values, such as counts, bounds and logit errors, make sense only in the words of the summary.
    """
    if not are_both_texts_or_id_lists(expected, actual) or expected == actual:
        return {}
    if is_token_id_list(expected) and not all(str(id) in pieces for id in expected + actual):
        return {}
    return {"expected": expected, "actual": actual}
