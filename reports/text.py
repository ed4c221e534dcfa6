"""Makes a model's text safe to show."""

import json
import re
from typing import Any


def printable(text: str) -> str:
    """Escape what a terminal would act on or hide. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def shortened(text: str, longest: int = 300) -> str:
    return text if len(text) <= longest else text[:longest] + " ..."


def quoted(value: Any, longest: int = 300) -> str:
    """A value as one printable line of JSON."""
    return printable(shortened(json.dumps(value, ensure_ascii=False), longest))


def web_link(address: str | None) -> str | None:
    """A ledger or a result file can come from anyone, and must not link to `javascript:`."""
    plain = address and address.isprintable() and not set(address) & set(' <>"`|')
    return address if address and plain and address.startswith(("https://", "http://")) else None


def first_sentence(text: str) -> str:
    return re.split(r"(?<=[^.]\.) (?=[A-Z])", text, maxsplit=1)[0]
