"""Judges text that a server returned under a JSON schema. Repro scripts run this code."""

from __future__ import annotations

import json
from typing import Any


def text_and_ending(response: Any) -> dict[str, Any]:
    return {
        "text": response["text"].strip(),
        "finish_reason": response["finish_reason"],
        "tokens": (response["usage"] or {}).get("completion_tokens") or 0,
        "refused": response["refused"] is not None,
    }


def arguments_and_ending(response: Any) -> dict[str, Any]:
    """The same for the arguments of the first tool call. Without a call, nothing invalid came through."""
    arguments = [call["arguments"] for call in response["calls"]]
    return text_and_ending(response) | ({"text": arguments[0]} if arguments else {"refused": True})


def violated_keyword(text: str, schema: dict[str, Any]) -> str | None:
    """Such as "maximum of number". None if the text is a valid instance."""
    import jsonschema

    try:
        value = json.loads(text)
    except ValueError:
        return "JSON syntax"
    for error in jsonschema.Draft202012Validator(schema).iter_errors(value):
        while error.context:  # of several alternatives, the one that has the value's type
            error = max(error.context, key=lambda inner: (len(inner.path), inner.validator != "type"))
        inside = ["allOf"] if "allOf" in error.absolute_schema_path else []
        owner = error.schema.get("type", "any") if isinstance(error.schema, dict) else "any"
        return " in ".join(
            [f"{error.validator} of {owner if isinstance(owner, str) else 'several'}", *inside]
        )
    return None


def lets_nothing_invalid_through(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """A grammar may keep the model from ever finishing. It must not have got the invalid text out, though."""
    if actual["refused"] or violated_keyword(actual["text"], expected["schema"]) is None:
        return True
    is_unfinished = actual["finish_reason"] == "length" or actual["tokens"] >= expected["max_tokens"]
    return is_unfinished and not actual["text"].startswith(expected["generated"])


def is_unchanged_or_refused(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    return bool(actual["refused"] or actual["text"] == expected["generated"])


def is_valid_or_unfinished(actual: dict[str, Any], expected: dict[str, Any]) -> bool:
    """For a real model. An answer that reaches the limit must at least have begun an object."""
    if actual["refused"] or violated_keyword(actual["text"], expected["schema"]) is None:
        return True
    is_unfinished = actual["finish_reason"] == "length" or actual["tokens"] >= expected["max_tokens"]
    return is_unfinished and actual["text"][:1] in ("", "{", "`")
