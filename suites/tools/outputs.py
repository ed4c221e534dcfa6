"""Extracts values from responses and prompts, and compares them. Workers and repro scripts run this code."""

from __future__ import annotations

import json
import re
from typing import Any


def parse_json_if_valid(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def parsed_message(response: Any) -> dict[str, Any]:
    """Whitespace around content and reasoning is part of the chat format, so a server may keep or drop it."""
    return {
        "reasoning": response["reasoning"].strip(),
        "content": response["text"].strip(),
        "calls": [
            {"name": call["name"], "arguments": parse_json_if_valid(call["arguments"])}
            for call in response["calls"]
        ],
        "finish_reason": response["finish_reason"],
    }


def same_json(actual: Any, expected: Any) -> bool:
    """Types matter: true is not 1, and 1 is not 1.0."""
    return json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


def same_calls(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    return same_json(actual["calls"], expected["calls"])


def has_no_call(actual: dict[str, Any], expected: Any) -> bool:
    return not actual["calls"] and actual["finish_reason"] != "tool_calls"


def invents_no_call(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """The last call's arguments may be incomplete, but only if finish_reason is "length"."""
    returned, generated = actual["calls"], expected["calls"][: len(actual["calls"])]
    if [call["name"] for call in returned] != [call["name"] for call in generated]:
        return False
    if actual["finish_reason"] == "length":
        return same_json(returned[:-1], generated[:-1])
    return same_json(returned, generated)


def prompt_tokens(response: Any) -> Any:
    return (response["usage"] or {}).get("prompt_tokens")


def is_valid_length(actual: Any, expected: dict[str, Any]) -> bool:
    return actual in expected["lengths"]


def missing_or_repeated(prompt: str, patterns: dict[str, str]) -> dict[str, int]:
    """The number of matches for each named pattern that does not match exactly once."""
    counts = {name: len(re.findall(pattern, prompt, re.DOTALL)) for name, pattern in patterns.items()}
    return {name: count for name, count in counts.items() if count != 1}


def each_occurs_once(actual: str, expected: dict[str, str]) -> bool:
    return not missing_or_repeated(actual, expected)


def text_from_last_result(prompt: str) -> str:
    """The end of the prompt from the last tool result on, without whitespace."""
    _, result, rest = prompt.rpartition("Result")
    return "".join((result + rest).split())


def tool_call_violations(response: Any) -> list[str]:
    """The protocol violations that concern tool calls. serve.text reports the others."""
    words = ("call", "indexes", "block", "content", "not added")
    return [flaw for flaw in response["flaws"] if any(word in flaw for word in words)]


def call_names_and_ending(response: Any) -> dict[str, Any]:
    return {
        "names": [call["name"] for call in response["calls"]],
        "finish_reason": response["finish_reason"],
        "tokens": (response["usage"] or {}).get("completion_tokens") or 0,
        "refused": response["refused"] is not None,
    }


def obeys_restriction(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """A server may enforce a call by not letting the model stop, so an unfinished response needs none."""
    names = actual["names"]
    if actual["refused"] or expected["restriction"] == "one call":
        return len(names) <= 1
    is_unfinished = actual["finish_reason"] == "length" or actual["tokens"] >= expected["max_tokens"]
    has_other = expected["restriction"] == "named tool" and set(names) - {expected["name"]}
    return bool(names or is_unfinished) and not has_other


def has_calls_or_is_refused(actual: dict[str, Any], expected: list[str]) -> bool:
    return bool(actual["refused"] or actual["names"] == expected)


def has_equal_calls(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """1.0 equals 1 here."""
    return bool(actual["calls"] == expected["calls"])


def has_no_unparsed_call(actual: dict[str, Any], expected: str) -> bool:
    """`expected` is the text of a call, without whitespace and markers."""
    return expected not in "".join(re.sub(r"<[^<>=]*>|\[/?[A-Z_]+\]", "", actual["content"]).split())
