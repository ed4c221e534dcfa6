"""Writes values as Python source. All of it is ASCII, so no editor or issue form can alter an input."""

import math
from collections.abc import Callable
from typing import Any

from llm_conformance.harness.repro import NoScript

WIDTH = 120


def refuse(value: Any) -> str:
    raise NoScript(f"a script cannot hold a {type(value).__name__}")


def literal(value: Any, other: Callable[[Any], str] = refuse) -> str:
    """`other` writes whatever is not plain data."""
    if isinstance(value, str):
        body = str.encode(value, "unicode_escape").decode().replace('"', '\\"')
        return f'"{body}"'
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if value is None or isinstance(value, bool | bytes):
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))
    if isinstance(value, list | tuple | dict):
        opening, items, closing = _parts(value, other)
        return opening + ", ".join(items) + closing
    return other(value)


def assignment(name: str, value: Any, other: Callable[[Any], str] = refuse) -> str:
    """`name = value`, with a long list or dict filled into lines."""
    if not isinstance(value, list | dict):
        return f"{name} = {literal(value, other)}"
    opening, items, closing = _parts(value, other)
    if len(line := f"{name} = {opening}{', '.join(items)}{closing}") <= WIDTH:
        return line
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > WIDTH - 6:
            rows.append("")
        rows[-1] += f" {item},"
    return "\n".join([f"{name} = {opening}", *[f"   {row}" for row in rows], closing])


def _parts(value: Any, other: Callable[[Any], str]) -> tuple[str, list[str], str]:
    if isinstance(value, dict):
        return "{", [f"{literal(key)}: {literal(each, other)}" for key, each in value.items()], "}"
    items = [literal(each, other) for each in value]
    return ("[", items, "]") if isinstance(value, list) else ("(", items, ",)" if len(items) == 1 else ")")
