"""Narrows a script's check to the one thing that was wrong in the response.

A property's relation allows for every correct response and every kind of wrong one. A script shows one case.
"""

import json
from dataclasses import dataclass
from typing import Any

from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase
from llm_conformance.harness.repro.server.judging import SAME_JSON

MESSAGE_PARTS = {
    "reasoning": "{reasoning}.strip()",
    "content": "{text}.strip()",
    "calls": "{parsed_calls}",
    "finish_reason": "{finish_reason}",
}
CALL_NAMES = '[call["name"] for call in {calls}]'
JSON_STARTS = ["", "{", "`"]  # a grammar may allow a code block
JSON_TEXTS = {
    "text_and_ending": "{text}.strip()",
    "arguments_and_ending": '"".join(call["arguments"] for call in {calls}[:1])',
}


@dataclass(frozen=True)
class NarrowCheck:
    template: str  # gives `actual`, from the fields of reading.py
    expected: Any
    condition: str = "actual == expected"
    label: str = ""  # printed before the expected value


def narrow_check(case: ServerCase) -> NarrowCheck | None:
    if not case.tested.is_single or len(case.tested.readers) != 1 or isinstance(case.expected, Exchange):
        return None
    [reader], actual, expected = case.tested.reader_names, case.actual, case.expected
    match getattr(case.relation, "__name__", ""):
        case "same_json" if reader == "parsed_message":
            return _wrong_parts_of_message(actual, expected)
        case "has_no_call" if reader == "parsed_message" and actual["calls"]:
            return NarrowCheck(CALL_NAMES, [])
        case "has_calls_or_is_refused":
            return NarrowCheck(CALL_NAMES, expected)
        case "obeys_restriction":
            return _broken_restriction(actual, expected)
        case "is_unchanged_or_refused":
            return NarrowCheck(JSON_TEXTS[reader], expected["generated"])
        case "lets_nothing_invalid_through" | "is_valid_or_unfinished" if is_not_json(actual["text"]):
            return NarrowCheck(JSON_TEXTS[reader], "a JSON object", f"actual[:1] in {literal(JSON_STARTS)}")
        case "lets_nothing_invalid_through" if actual["text"] == expected["generated"]:
            label = " anything but this, which the requested format forbids:"
            return NarrowCheck(JSON_TEXTS[reader], expected["generated"], "actual != expected", label)
        case "has_true_logprobs" if not actual["tokens"]:
            return NarrowCheck(
                "len({logprob_entries})", 0, "actual > expected", " log probabilities, more than"
            )
    return None


def is_not_json(text: str) -> bool:
    """Whether the text cannot even become an object, which all of our schemas ask for."""
    return text[:1] not in JSON_STARTS


def _wrong_parts_of_message(actual: dict[str, Any], expected: dict[str, Any]) -> NarrowCheck:
    wrong = [name for name in MESSAGE_PARTS if _as_json(actual[name]) != _as_json(expected[name])]
    items = ", ".join(f'"{name}": {MESSAGE_PARTS[name]}' for name in wrong)
    condition = SAME_JSON if "calls" in wrong else "actual == expected"
    return NarrowCheck("{{" + items + "}}", {name: expected[name] for name in wrong}, condition)


def _as_json(value: Any) -> str:
    """Tells true from 1, and 1 from 1.0."""
    return json.dumps(value, sort_keys=True)


def _broken_restriction(actual: dict[str, Any], expected: dict[str, Any]) -> NarrowCheck:
    if expected["restriction"] == "one call":
        return NarrowCheck(CALL_NAMES, "at most one call", "len(actual) <= 1")
    if actual["names"]:
        return NarrowCheck(CALL_NAMES, [expected["name"]], "set(actual) <= set(expected)", " calls only to")
    tokens = '({usage} or {{}}).get("completion_tokens") or 0'
    return NarrowCheck(
        '{{"calls": ' + CALL_NAMES + ', "finish_reason": {finish_reason}, "tokens": ' + tokens + "}}",
        "a call, or a response that reaches the token limit",
        f'actual["calls"] or actual["finish_reason"] == "length" or actual["tokens"] >= '
        f"{expected['max_tokens']}",
    )
