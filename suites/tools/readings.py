"""What a claim reads of a reply or a prompt, and how it compares that. Workers and scripts run these."""

from __future__ import annotations

import json
import re
from typing import Any


def loaded_or_text(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def message_of(reply: Any) -> dict[str, Any]:
    """Whitespace around the content and the reasoning is the format's, and a server may keep it."""
    return {
        "reasoning": reply["reasoning"].strip(),
        "content": reply["text"].strip(),
        "calls": [
            {"name": each["name"], "arguments": loaded_or_text(each["arguments"])} for each in reply["calls"]
        ],
        "finish_reason": reply["finish_reason"],
    }


def same_json(actual: Any, expected: Any) -> bool:
    """Types count: true is not 1, and 1 is not 1.0."""
    return json.dumps(actual, sort_keys=True) == json.dumps(expected, sort_keys=True)


def same_calls(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    return same_json(actual["calls"], expected["calls"])


def has_no_call(actual: dict[str, Any], expected: Any) -> bool:
    return not actual["calls"] and actual["finish_reason"] != "tool_calls"


def invents_no_call(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """The last call may be unfinished only where finish_reason says that the answer is."""
    got, meant = actual["calls"], expected["calls"][: len(actual["calls"])]
    whole = len(got) - (actual["finish_reason"] == "length" and bool(got))
    return [each["name"] for each in got] == [each["name"] for each in meant] and same_json(
        got[:whole], meant[:whole]
    )


def prompt_tokens(reply: Any) -> Any:
    return (reply["usage"] or {}).get("prompt_tokens")


def has_length(actual: Any, expected: dict[str, Any]) -> bool:
    return actual in expected["lengths"]


def amiss(prompt: str, wanted: dict[str, str]) -> dict[str, int]:
    """How often each thing is in the prompt, where that is not once. `wanted` has a pattern for each."""
    counts = {what: len(re.findall(pattern, prompt, re.DOTALL)) for what, pattern in wanted.items()}
    return {what: count for what, count in counts.items() if count != 1}


def has_each_once(actual: str, expected: dict[str, str]) -> bool:
    return not amiss(actual, expected)


def from_result(prompt: str) -> str:
    """Less its whitespace."""
    return "".join("".join(prompt.rpartition("Result")[1:]).split())


def flaws_of_calls(reply: Any) -> list[str]:
    """Any other is for serve.text."""
    return [flaw for flaw in reply["flaws"] if "call" in flaw]
