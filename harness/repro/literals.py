"""Writes values as Python source. The output is ASCII, so that no editor or issue form can alter an input."""

import math
from collections.abc import Callable
from typing import Any

from llm_conformance.harness.repro import ScriptError

LINE_WIDTH = 120


def _reject_value(value: Any) -> str:
    raise ScriptError(f"a value of type {type(value).__name__} cannot be written as Python source")


def literal(value: Any, fallback: Callable[[Any], str] = _reject_value) -> str:
    """Python source for the value. `fallback` is called for anything that is not plain data."""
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
        opening, items, closing = _brackets_and_items(value, fallback)
        return opening + ", ".join(items) + closing
    return fallback(value)


def assignment(name: str, value: Any, fallback: Callable[[Any], str] = _reject_value) -> str:
    """`name = value`, with a long list or dict wrapped over several lines."""
    if not isinstance(value, list | dict):
        return f"{name} = {literal(value, fallback)}"
    opening, items, closing = _brackets_and_items(value, fallback)
    if len(line := f"{name} = {opening}{', '.join(items)}{closing}") <= LINE_WIDTH:
        return line
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > LINE_WIDTH - 6:
            rows.append("")
        rows[-1] += f" {item},"
    return "\n".join([f"{name} = {opening}", *[f"   {row}" for row in rows], closing])


def _brackets_and_items(value: Any, fallback: Callable[[Any], str]) -> tuple[str, list[str], str]:
    if isinstance(value, dict):
        return "{", [f"{literal(key)}: {literal(item, fallback)}" for key, item in value.items()], "}"
    items = [literal(item, fallback) for item in value]
    return ("[", items, "]") if isinstance(value, list) else ("(", items, ",)" if len(items) == 1 else ")")
