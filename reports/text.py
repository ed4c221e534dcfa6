"""Text helpers for reports, including those that make a model's or a server's text safe to show."""

import json
import re
from typing import Any


def escape_unprintable(text: str) -> str:
    """Escape what a terminal would act on or hide. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def truncate_with_ellipsis(text: str, max_length: int = 300) -> str:
    return text if len(text) <= max_length else text[:max_length] + " ..."


def as_one_line_json(value: Any, max_length: int = 300) -> str:
    """A value as one printable line of JSON."""
    return escape_unprintable(truncate_with_ellipsis(json.dumps(value, ensure_ascii=False), max_length))


def count_with_plural_noun(count: int, noun: str) -> str:
    """As in "1 cell" and "1,200 cells"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def url_if_safe_to_link(address: str | None) -> str | None:
    """The address if it is a plain http(s) URL. A ledger from someone else must not link to `javascript:`."""
    is_plain = address and address.isprintable() and not set(address) & set(' <>"`|')
    return address if address and is_plain and address.startswith(("https://", "http://")) else None


def first_sentence(text: str) -> str:
    return re.split(r"(?<=[^.]\.) (?=[A-Z])", text, maxsplit=1)[0]
