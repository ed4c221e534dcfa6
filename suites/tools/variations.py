"""The ways in which a real model writes a tool call differently from its template."""

import json
import re
from collections.abc import Callable
from typing import Any

VARIATIONS = ("no line breaks", "compact JSON", "indented JSON", "the name last", "escapes", "whole floats")


def vary(text: str, variation: str) -> str:
    """The text of a turn, with its calls written in this other way. They still mean the same."""
    match variation:
        case "no line breaks":
            return re.sub(r"(?<=>)\n(?=[{<])|(?<=\})\n(?=<)", "", text)
        case "compact JSON":
            return _rewrite_json(
                text, lambda value: json.dumps(value, ensure_ascii=False, separators=(",", ":"))
            )
        case "indented JSON":
            return _rewrite_json(text, lambda value: json.dumps(value, ensure_ascii=False, indent=2))
        case "the name last":
            return _rewrite_json(text, lambda value: json.dumps(_with_name_last(value), ensure_ascii=False))
        case "escapes":
            return _rewrite_json(text, lambda value: json.dumps(value).replace("/", "\\/"))
    return re.sub(r"(?<=[:>\s])(-?\d+)(?=[,}<\n])", r"\1.0", text)


def _with_name_last(value: dict[str, Any]) -> dict[str, Any]:
    is_whole_call = "name" in value and value.keys() & {"arguments", "parameters"}
    return dict(sorted(value.items(), key=lambda item: item[0] == "name")) if is_whole_call else value


def _rewrite_json(text: str, dump: Callable[[Any], str]) -> str:
    """Replaces each outermost JSON object in the text."""
    if (start := text.find("{")) < 0:
        return text
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
    except ValueError:
        return text[: start + 1] + _rewrite_json(text[start + 1 :], dump)
    return text[:start] + dump(value) + _rewrite_json(text[end:], dump)
