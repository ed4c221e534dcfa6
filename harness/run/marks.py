"""Describes what a fault does, in terms that do not depend on the input which a seed led to."""

import json
import re
import unicodedata
from collections import Counter
from typing import Any

from llm_conformance.adapters.registry import FILES
from llm_conformance.harness.claim import Failure, pieces_of
from llm_conformance.reports.parting import comparable, is_ids, middles

CATEGORIES = {"L": "letter", "M": "mark", "N": "digit", "P": "punctuation", "S": "symbol", "Z": "space"}


def marks_of(failure: Failure) -> list[str]:
    """Empty where only the claim and the kind tell faults apart, as with wrong logits."""
    if raised := failure.raised:
        words = " ".join(re.findall(r"\b[A-Za-z]{2,}\b", re.sub(r"\S*/\S*", "", raised.message))[:9])
        return [f"{raised.type} in {raised.place}" if raised.place else f"{raised.type}: {words}"]
    expected, actual = failure.shown
    if failure.claim.pipeline.loaded.runtime.name == FILES:
        # A measure of the weights is another at each checkpoint.
        settled = is_ids(actual) or isinstance(actual, str | int)
        return [f"{_brief(failure.input)} is {_brief(actual) if settled else 'wrong'}"]
    if not comparable(expected, actual):
        return []
    _, right, wrong = middles(expected, actual)
    if is_ids(expected):
        pieces = pieces_of(failure, [right, wrong])
        if not pieces:
            return []
        right, wrong = ("".join(pieces[str(id)] for id in part) for part in (right, wrong))
    right, wrong = (re.sub(r"(\\x[0-9a-f]{2})+", "\ufffd", part) for part in (right, wrong))
    lost, gained = Counter(right) - Counter(wrong), Counter(wrong) - Counter(right)
    if not (lost or gained):
        return sorted({f"regroups {_class_of(each)}" for each in right})
    return sorted({*(f"loses {_name(each)}" for each in lost), *(f"gains {_name(each)}" for each in gained)})


def _brief(value: Any) -> str:
    return json.dumps(value, default=str)[:100]


def _name(character: str) -> str:
    """Runtimes mistreat single signs and spaces of ASCII, and other characters by the class."""
    single = character.isascii() and not character.isalnum()
    return json.dumps(character) if single else _class_of(character)


def _class_of(character: str) -> str:
    if not character.isascii():
        return "non-ASCII"
    return CATEGORIES.get(unicodedata.category(character)[0], "control")
