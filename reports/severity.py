"""Derives a finding's severity from what goes wrong and from how ordinary the failing input is.

|                             | ordinary input | unusual input |
|-----------------------------|----------------|---------------|
| crash, hang or wrong output | high           | medium        |
| an error, or a side effect  | medium         | low           |
| cosmetic, or only a warning | low            | low           |
"""

import re
import unicodedata
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from llm_conformance.reports.differences import is_token_id_list
from llm_conformance.reports.results import FILES, Finding, Result, Severity, Status


class Harm(Enum):
    CRASH = auto()
    HANG = auto()
    ERROR = auto()  # an exception or an HTTP error, after which the runtime still works
    WRONG_OUTPUT = auto()
    WRONG_SPEED_OR_METADATA = (
        auto()
    )  # the output is right, but its speed, memory, token counts or wire format are not
    COSMETIC = auto()


# Each set holds property ids and claim labels.
CHECKS_OF_SPEED_OR_METADATA = {
    "cache.hit",
    "serve.usage",
    "growth",
    "hit",
    "option applies",
    "well formed",
    "serve.logprobs",
    "n",
    "stop sequence named",
}
CHECKS_WITH_UNUSUAL_INPUT = {
    "roundtrip.long_runs",
    "weights.input_only_ids",
    "stray bytes",
    "cut off",
    "changed setting",
}
CHECKS_WITH_SPECIAL_TOKEN_INPUT = {
    "special.ids",
    "special tokens",
    "parsing on",
}  # special tokens are ordinary input
CHECKS_OF_DISPLAYED_TEXT = {
    "roundtrip.stream",
    "agreement.decode",
    "serve.text",
}  # no model reads their output

# The HTTP client appends this to an error if the server no longer responds afterwards.
SERVER_STOPPED_RESPONDING_PHRASE = "and then it answers nothing"
SPECIAL_TOKEN_PATTERN = re.compile(r"<[|｜][^>]*>|</?[a-z_]+>|\[/?[A-Z_]+\]")
RESERVED_TOKEN_PATTERN = re.compile(r"[<\[].*(reserved|unused|placeholder).*[>\]]", re.IGNORECASE)
EMOJI_PATTERN = re.compile("[\U0001f000-\U0001faff\u2600-\u2bff\u200d]")
UNUSUAL_UNICODE_CATEGORIES = ("Cc", "Cf", "Cn", "Co", "Cs", "Zl", "Zp", "Zs")


def severity_of(cell: Result, finding: Finding) -> Severity:
    harm = classify_harm(cell, finding)
    if harm is Harm.COSMETIC or finding.status is Status.WARN:
        return Severity.LOW
    is_ordinary = _has_ordinary_input(cell, finding)
    if harm in (Harm.ERROR, Harm.WRONG_SPEED_OR_METADATA):
        return Severity.MEDIUM if is_ordinary else Severity.LOW
    return Severity.HIGH if is_ordinary else Severity.MEDIUM


def classify_harm(cell: Result, finding: Finding) -> Harm:
    if finding.kind == "crash":
        return Harm.CRASH
    if finding.kind == "hang":
        return Harm.HANG
    if finding.kind.startswith("raises"):
        return Harm.HANG if SERVER_STOPPED_RESPONDING_PHRASE in str(finding.actual) else Harm.ERROR
    if _finding_belongs_to_checks(CHECKS_OF_SPEED_OR_METADATA, cell, finding):
        return Harm.WRONG_SPEED_OR_METADATA
    if _finding_belongs_to_checks(CHECKS_OF_DISPLAYED_TEXT, cell, finding) and _only_outer_whitespace_differs(
        finding
    ):
        return Harm.COSMETIC
    return Harm.WRONG_OUTPUT


def _finding_belongs_to_checks(checks: set[str], cell: Result, finding: Finding) -> bool:
    return cell.property in checks or finding.claim in checks


def _only_outer_whitespace_differs(finding: Finding) -> bool:
    """A text of whitespace alone does not count: a runtime that loses every newline shrinks to that too."""
    expected, actual = finding.expected, finding.actual
    if not (isinstance(expected, str) and isinstance(actual, str) and expected.strip()):
        return False
    return expected.strip() == actual.strip() and (actual in expected or expected in actual)


def _has_ordinary_input(cell: Result, finding: Finding) -> bool:
    value = finding.input
    if (
        _finding_belongs_to_checks(CHECKS_WITH_UNUSUAL_INPUT, cell, finding)
        or value == ""
        or _generation_option_count(value) > 1
    ):
        return False
    if is_token_id_list(value) and value and all(str(id) in finding.pieces for id in value):
        return _are_ordinary_tokens([finding.pieces[str(id)] for id in value])
    allows_special_tokens = cell.runtime == FILES or _finding_belongs_to_checks(
        CHECKS_WITH_SPECIAL_TOKEN_INPUT, cell, finding
    )
    return all(
        _is_ordinary_text(text) and (allows_special_tokens or not SPECIAL_TOKEN_PATTERN.search(text))
        for text in _nested_strings(value)
    )


def _generation_option_count(value: Any) -> int:
    """One documented option is ordinary use. A fault that needs a combination of them is not."""
    groups = [value.get("options"), value.get("sampling")] if isinstance(value, dict) else []
    return sum(len(group) for group in groups if isinstance(group, dict))


def _are_ordinary_tokens(pieces: list[str]) -> bool:
    """An empty piece is an embedding row without a token. A piece has its invalid bytes as escapes."""
    if any(not piece or RESERVED_TOKEN_PATTERN.fullmatch(piece) for piece in pieces):
        return False
    escaped = "".join(pieces).encode(errors="replace")
    raw = re.sub(rb"\\x([89a-f][0-9a-f])", lambda match: bytes.fromhex(match[1].decode()), escaped)
    return _is_ordinary_text(SPECIAL_TOKEN_PATTERN.sub("", raw.decode(errors="replace")))


def _is_ordinary_text(text: str) -> bool:
    """Text in any widely used script is ordinary. Unicode 3.2 has them all, and every Python has it."""
    rest = EMOJI_PATTERN.sub("", re.sub("[ \t\r\n]", "", text))
    return unicodedata.is_normalized("NFC", text) and not any(
        character in "\ufffd▁" or unicodedata.ucd_3_2_0.category(character) in UNUSUAL_UNICODE_CATEGORIES
        for character in rest
    )


def _nested_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested_strings(item)
