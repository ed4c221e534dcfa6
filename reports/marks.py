"""Marks are short descriptions of a failure's symptom, such as "loses digit", that hold under any seed."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from typing import Any

from llm_conformance.reports.differences import (
    are_both_texts_or_id_lists,
    is_token_id_list,
    strip_common_prefix_and_suffix,
)
from llm_conformance.reports.results import FILES, Finding, Result

UNICODE_CATEGORY_NAMES = {
    "L": "letter",
    "M": "mark",
    "N": "digit",
    "P": "punctuation",
    "S": "symbol",
    "Z": "space",
}
MAX_VALUE_LENGTH_IN_SYMPTOM_TAG = 100


def symptom_tags_of_exception(type: str, message: str, place: str) -> list[str]:
    words = " ".join(re.findall(r"\b[A-Za-z]{2,}\b", re.sub(r"\S*/\S*", "", message))[:9])
    return [f"{type} in {place}" if place else f"{type}: {words}"]


def symptom_tags_of_wrong_value(result: Result, finding: Finding) -> list[str]:
    """The marks of a wrong value. Empty if only the claim and kind identify the fault, as for logits."""
    expected, actual = finding.expected, finding.actual
    if result.runtime == FILES or is_about_single_number(finding):
        # A measure of the weights differs at each checkpoint, so its value does not identify a fault.
        if "weights" in result.property and not (is_token_id_list(actual) or isinstance(actual, str | int)):
            return [f"{_shortened_json_with_hash(finding.input)} is wrong"]
        if (
            isinstance(expected, str)
            and isinstance(actual, str)
            and len(actual) > MAX_VALUE_LENGTH_IN_SYMPTOM_TAG
        ):
            actual = strip_common_prefix_and_suffix(expected, actual)[
                1:
            ]  # the rest of a prompt may hold today's date
        return [f"{_shortened_json_with_hash(finding.input)} is {_shortened_json_with_hash(actual)}"]
    if not are_both_texts_or_id_lists(expected, actual):
        return []
    _, right, wrong = strip_common_prefix_and_suffix(expected, actual)
    if is_token_id_list(expected):
        if not all(str(id) in finding.pieces for id in right + wrong):
            return []
        right, wrong = ("".join(finding.pieces[str(id)] for id in part) for part in (right, wrong))
    # A token's text has its invalid bytes as escapes.
    right, wrong = (re.sub(r"(\\x[0-9a-f]{2})+", "\ufffd", part) for part in (right, wrong))
    lost, gained = Counter(right) - Counter(wrong), Counter(wrong) - Counter(right)
    if not (lost or gained):
        return sorted({f"regroups {_character_class_name(each)}" for each in right})
    return sorted(
        {
            *(f"loses {_character_or_class_name(each)}" for each in lost),
            *(f"gains {_character_or_class_name(each)}" for each in gained),
        }
    )


def is_about_single_number(finding: Finding) -> bool:
    """Whether the finding is about one number, such as a token's id or a config value."""
    return isinstance(finding.input, str | int) and isinstance(finding.actual, int | float | None)


def _shortened_json_with_hash(value: Any) -> str:
    text = json.dumps(value, default=str)
    if len(text) <= MAX_VALUE_LENGTH_IN_SYMPTOM_TAG:
        return text
    return f"{text[:MAX_VALUE_LENGTH_IN_SYMPTOM_TAG]}... ({hashlib.sha256(text.encode()).hexdigest()[:8]})"


def _character_or_class_name(character: str) -> str:
    """Names ASCII punctuation and spaces singly and other characters by class, as faults affect them."""
    single = character.isascii() and not character.isalnum()
    return json.dumps(character) if single else _character_class_name(character)


def _character_class_name(character: str) -> str:
    if not character.isascii():
        return "non-ASCII"
    return UNICODE_CATEGORY_NAMES.get(unicodedata.category(character)[0], "control")
