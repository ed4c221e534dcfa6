"""Turns a conversation, in the short form that inputs have, into messages and tools. See docs/tools.md."""

import json
from dataclasses import dataclass
from typing import Any

from llm_conformance.fixtures.formats.messages import in_parts

Json = dict[str, Any]
OPTIONAL, ENUM, CHOICES = "zone", "mode", ["fast", "slow"]  # the parameters that a schema treats so
DESCRIPTION = 'Finds "é" <&>'  # which engines escape in different ways
PLAIN_CALL: Json = {"name": "look_up", "arguments": {"word": "a"}}
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True)
class Form:
    """How messages are written, where templates and the protocol differ."""

    text_arguments: bool = False  # as JSON text, and not as an object
    no_content: str | None = ""  # beside a call
    reasoning: tuple[str, ...] = ()  # its keys
    named_ids: bool = False  # the call's id holds the tool's name, and is all that the template writes
    named_results: bool = True


def schema_of(value: Any, key: str = "") -> Json:
    if isinstance(value, dict):
        properties = {name: schema_of(each, name) for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": [n for n in value if n != OPTIONAL]}
    if isinstance(value, list):
        first, *others = map(schema_of, value or [""])
        return {"type": "array", "items": first if all(each == first for each in others) else {}}
    return {"type": TYPES[type(value)]} | ({"enum": CHOICES} if key == ENUM and value in CHOICES else {})


def calls_in(conversation: Json) -> list[Json]:
    return [call for turn in conversation["turns"] for call in turn.get("calls", [])]


def tools_for(calls: list[Json]) -> list[Json]:
    """Those that the calls fit. There are none if two calls give one tool different parameters."""
    tools: dict[str, Json] = {}
    for call in calls or [PLAIN_CALL]:
        parameters = schema_of(call["arguments"])
        for name, each in parameters["properties"].items():
            each["description"] = f"The {name}"
        tool = {"name": call["name"], "description": DESCRIPTION, "parameters": parameters}
        if tools.setdefault(call["name"], tool) != tool:
            return []
    return [{"type": "function", "function": tool} for tool in tools.values()]


def answer_of(turn: Json, form: Form, first: int = 0) -> Json:
    """The assistant's message. Its calls are numbered from `first`."""
    calls = [
        {
            "id": f"functions.{call['name']}:{number}" if form.named_ids else f"call{number:05}",
            "type": "function",
            "function": {
                "name": call["name"],
                "arguments": json.dumps(call["arguments"], ensure_ascii=False)
                if form.text_arguments
                else call["arguments"],
            },
        }
        for number, call in enumerate(turn.get("calls", []), start=first)
    ]
    message = {
        "role": "assistant",
        "content": turn.get("content") or (form.no_content if calls else "Answer"),
    }
    message |= dict.fromkeys(form.reasoning if turn.get("reasoning") else (), turn.get("reasoning"))
    return message | ({"tool_calls": calls} if calls else {})


def messages_of(conversation: Json, form: Form) -> list[Json]:
    """They end with a user's message or a result, so that it is the assistant's turn."""
    messages = [{"role": "system", "content": conversation["system"]}] if "system" in conversation else []
    count = 0
    for turn in conversation["turns"]:
        if not messages or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": turn.get("user", "Question")})
        messages.append(answer := answer_of(turn, form, count))
        for call, made in zip(turn.get("calls", []), answer.get("tool_calls", []), strict=True):
            result = {"role": "tool", "tool_call_id": made["id"], "content": call.get("result", "Result")}
            result |= {"name": call["name"]} if form.named_results else {}
            messages += in_parts([result]) if conversation.get("parts") else [result]
            count += 1
    if not messages or messages[-1]["role"] != "tool":
        messages.append({"role": "user", "content": "Sequel" if conversation["turns"] else "Question"})
    return messages


def map_strings(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []
    map_strings(value, found.append)
    return found
