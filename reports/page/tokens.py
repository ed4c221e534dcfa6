"""Lines up expected and actual, token by token, with what cannot be seen made visible."""

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

from llm_conformance.reports.parting import shared
from llm_conformance.reports.results import Finding

SYMBOLS = {" ": "·", "\n": "\\n", "\t": "\\t", "\r": "\\r"}
BLANK_LETTERS = "\u115f\u1160\u2800\u3164\uffa0"  # printable, and drawn as nothing
MOST_COMPARED = 600  # the comparison is quadratic, and a shrunk input is far shorter
CONTEXT = 40
LONGEST_TOKEN = 400


@dataclass(frozen=True)
class Token:
    text: str
    id: int | None = None
    changed: bool = False
    gap: bool = False  # stands for tokens that are left out


def visible(text: str) -> list[tuple[bool, str]]:
    """Stretches of the text, each with whether it stands for characters that would not show."""

    def hidden(c: str) -> bool:
        # A combining mark would hide on its neighbour, and the symbol for a space must not pass for one.
        unseen = c in SYMBOLS or c in BLANK_LETTERS or c == SYMBOLS[" "]
        return unseen or not c.isprintable() or unicodedata.category(c) in ("Mn", "Me")

    return [
        (stands_in, "".join(SYMBOLS.get(c) or ascii(c)[1:-1] if stands_in else c for c in run))
        for stands_in, run in groupby(text, hidden)
    ]


def tokens_of(value: Any, pieces: dict[str, str]) -> list[Token] | None:
    """A text's words and single other characters, or a list's ids. None for any other value."""
    if isinstance(value, str):
        return [Token(text) for text in re.findall(r"<\|\w+\|>|[A-Za-z]{1,40}|.", value, re.DOTALL)]
    if type(value) is int and str(value) in pieces:
        value = [value]
    if isinstance(value, list) and all(type(id) is int for id in value):
        return [Token(pieces.get(str(id), "")[:LONGEST_TOKEN], id) for id in value]
    return None


def rows_of(finding: Finding) -> dict[str, list[Token] | str]:
    """Input, expected and actual: each as tokens, or where it has none as JSON."""
    values = {"input": finding.input, "expected": finding.expected, "actual": finding.actual}
    rows = {name: tokens_of(value, finding.pieces) for name, value in values.items()}
    prose = finding.kind.startswith(("raises", "crash", "hang")) or isinstance(finding.actual, dict)
    if not prose and type(finding.expected) is type(finding.actual):
        if rows["expected"] is not None and rows["actual"] is not None:
            rows["expected"], rows["actual"] = _compared(rows["expected"], rows["actual"])
    else:
        rows |= {name: None for name in ("expected", "actual") if isinstance(values[name], str)}
    return {name: _as_text(values[name]) if row is None else _cut(row) for name, row in rows.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        value = {key: each for key, each in value.items() if key != "error_by_position"}  # that is plotted
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _compared(expected: list[Token], actual: list[Token]) -> tuple[list[Token], list[Token]]:
    start = shared(expected, actual)
    end = shared(expected[start:][::-1], actual[start:][::-1])
    left, right = (row[start : len(row) - end][:MOST_COMPARED] for row in (expected, actual))
    for tag, a, b, c, d in SequenceMatcher(None, left, right, autojunk=False).get_opcodes():
        if tag != "equal":
            left[a:b] = [replace(token, changed=True) for token in left[a:b]]
            right[c:d] = [replace(token, changed=True) for token in right[c:d]]

    def framed(middle: list[Token], row: list[Token]) -> list[Token]:
        before, after = row[:start], row[start + len(middle) :]
        kept = CONTEXT if len(after) == end else 0  # what was not compared is not shown
        return _gap(start - CONTEXT) + before[-CONTEXT:] + middle + after[:kept] + _gap(len(after) - kept)

    return framed(left, expected), framed(right, actual)


def _cut(tokens: list[Token]) -> list[Token]:
    if any(token.gap for token in tokens):
        return tokens
    return tokens[:MOST_COMPARED] + _gap(len(tokens) - MOST_COMPARED)


def _gap(count: int) -> list[Token]:
    return [Token(f"{count:,} more", gap=True)] if count > 0 else []
