"""Text helpers for reports, including those that make a model's or a server's text safe to show."""

import json
import re
from typing import Any


def printable(text: str) -> str:
    """Escape what a terminal would act on or hide. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def shortened(text: str, max_length: int = 300) -> str:
    return text if len(text) <= max_length else text[:max_length] + " ..."


def as_one_line_json(value: Any, max_length: int = 300) -> str:
    """A value as one printable line of JSON."""
    return printable(shortened(json.dumps(value, ensure_ascii=False), max_length))


def counted(count: int, noun: str) -> str:
    """As in "1 cell" and "1,200 cells"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def web_link(address: str | None) -> str | None:
    """The address if it is a plain http(s) URL. A ledger from someone else must not link to `javascript:`."""
    is_plain = address and address.isprintable() and not set(address) & set(' <>"`|')
    return address if address and is_plain and address.startswith(("https://", "http://")) else None


def first_sentence(text: str) -> str:
    return re.split(r"(?<=[^.]\.) (?=[A-Z])", text, maxsplit=1)[0]
