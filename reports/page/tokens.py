"""Aligns the expected and the actual output token by token, and makes invisible characters visible."""

import re
import unicodedata
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from llm_conformance.reports.differences import common_prefix_length
from llm_conformance.reports.results import Finding

WHITESPACE_SYMBOLS = {" ": "·", "\n": "\\n", "\t": "\\t", "\r": "\\r"}
BLANK_LETTERS = "\u115f\u1160\u2800\u3164\uffa0"  # Python calls them printable, but they have no glyph
MAX_TOKENS_COMPARED = 600  # the comparison is quadratic, and a shrunk input is far shorter
CONTEXT_TOKENS = 40  # equal tokens shown before and after the difference
MAX_TOKEN_LENGTH = 400


@dataclass(frozen=True)
class Token:
    text: str
    id: int | None = None
    changed: bool = False
    is_ellipsis: bool = False  # a placeholder for tokens that are not shown


def escape_invisible(text: str) -> list[tuple[bool, str]]:
    """Splits the text into runs. Each comes with whether it was replaced by symbols or escapes."""
    runs = []
    for invisible, characters in groupby(text, _is_invisible):
        if invisible:
            runs.append((True, "".join(WHITESPACE_SYMBOLS.get(c) or ascii(c)[1:-1] for c in characters)))
        else:
            runs.append((False, "".join(characters)))
    return runs


def token_diff(finding: Finding) -> dict[str, list[Token]]:
    """The rows "input", "expected" and "actual". Empty unless the outputs are unequal texts or ids."""
    if finding.is_exception:
        return {}
    if type(finding.expected) is not type(finding.actual) or finding.expected == finding.actual:
        return {}
    expected = _split_into_tokens(finding.expected, finding.pieces)
    actual = _split_into_tokens(finding.actual, finding.pieces)
    if expected is None or actual is None:
        return {}
    rows = {}
    if (input_tokens := _split_into_tokens(finding.input, finding.pieces)) is not None:
        hidden_count = len(input_tokens) - MAX_TOKENS_COMPARED
        rows["input"] = input_tokens[:MAX_TOKENS_COMPARED] + _ellipsis(hidden_count)
    rows["expected"], rows["actual"] = _mark_differences(expected, actual)
    return rows


def _is_invisible(character: str) -> bool:
    if character in WHITESPACE_SYMBOLS or character in BLANK_LETTERS or not character.isprintable():
        return True
    # A real "·" must not be taken for a space, and a combining mark would merge into its neighbour.
    return character == WHITESPACE_SYMBOLS[" "] or unicodedata.category(character) in ("Mn", "Me")


def _split_into_tokens(value: Any, pieces: dict[str, str]) -> list[Token] | None:
    """A text's words and other single characters, or a list's token ids. None for any other value."""
    if isinstance(value, str):
        return [Token(text) for text in re.findall(r"<\|\w+\|>|[A-Za-z]{1,40}|.", value, re.DOTALL)]
    ids = [value] if type(value) is int else value
    if not (isinstance(ids, list) and all(type(id) is int for id in ids)):
        return None
    if ids and not any(str(id) in pieces for id in ids):  # a shape or a mask, say
        return None
    return [Token(pieces.get(str(id), "")[:MAX_TOKEN_LENGTH], id) for id in ids]


def _mark_differences(expected: list[Token], actual: list[Token]) -> tuple[list[Token], list[Token]]:
    """Marks the tokens that differ, and drops equal ones that are far from them."""
    prefix_length = common_prefix_length(expected, actual)
    suffix_length = common_prefix_length(expected[prefix_length:][::-1], actual[prefix_length:][::-1])
    left, right = (
        row[prefix_length : len(row) - suffix_length][:MAX_TOKENS_COMPARED] for row in (expected, actual)
    )
    for tag, i1, i2, j1, j2 in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
        if tag != "equal":
            left[i1:i2] = [replace(token, changed=True) for token in left[i1:i2]]
            right[j1:j2] = [replace(token, changed=True) for token in right[j1:j2]]

    def with_context(middle: list[Token], row: list[Token]) -> list[Token]:
        before, after = row[:prefix_length], row[prefix_length + len(middle) :]
        # If the middle was truncated, what follows was never compared and must not look equal.
        shown_after = CONTEXT_TOKENS if len(after) == suffix_length else 0
        return [
            *_ellipsis(prefix_length - CONTEXT_TOKENS),
            *before[-CONTEXT_TOKENS:],
            *middle,
            *after[:shown_after],
            *_ellipsis(len(after) - shown_after),
        ]

    return with_context(left, expected), with_context(right, actual)


def _ellipsis(hidden_count: int) -> list[Token]:
    return [Token(f"{hidden_count:,} more", is_ellipsis=True)] if hidden_count > 0 else []
