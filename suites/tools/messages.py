"""Expands a conversation from the short form that test cases store into OpenAI-style messages and tools.

A conversation has `turns`, and optionally a `system` message, template `switches`, and `parts`, which sends
tool results as lists of content parts. A turn is one assistant message, with optional `reasoning`, `content`
and `calls`. A call has a `name`, `arguments`, and optionally its `result`. User messages are filled in.
"""

import json
from dataclasses import dataclass
from typing import Any

from llm_conformance.fixtures.formats.messages import with_content_parts

Json = dict[str, Any]
# A tool's schema is derived from its call. It makes these two parameters optional and an enum.
OPTIONAL_PARAMETER, ENUM_PARAMETER, ENUM_VALUES = "zone", "mode", ["fast", "slow"]
TOOL_DESCRIPTION = 'Finds "é" <&>'  # template engines escape these characters differently
SIMPLE_CALL: Json = {"name": "look_up", "arguments": {"word": "a"}}
JSON_SCHEMA_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True)
class MessageFormat:
    """The details of messages on which chat templates and the OpenAI protocol differ."""

    arguments_as_string: bool = False  # a JSON string instead of an object
    empty_content: str | None = ""  # the content of a message that has only tool calls
    reasoning_keys: tuple[str, ...] = ()
    call_id_includes_name: bool = False  # for templates that render only the id, and not the tool's name
    results_include_name: bool = True


def infer_schema(value: Any, key: str = "") -> Json:
    if isinstance(value, dict):
        properties = {name: infer_schema(member, name) for name, member in value.items()}
        required = [name for name in value if name != OPTIONAL_PARAMETER]
        return {"type": "object", "properties": properties, "required": required}
    if isinstance(value, list):
        schemas = [infer_schema(item) for item in value or [""]]
        is_uniform = all(schema == schemas[0] for schema in schemas)
        return {"type": "array", "items": schemas[0] if is_uniform else {}}
    schema: Json = {"type": JSON_SCHEMA_TYPES[type(value)]}
    if key == ENUM_PARAMETER and value in ENUM_VALUES:
        schema["enum"] = ENUM_VALUES
    return schema


def calls_in(conversation: Json) -> list[Json]:
    return [call for turn in conversation["turns"] for call in turn.get("calls", [])]


def tools_for(calls: list[Json]) -> list[Json]:
    """Tool definitions that fit the calls. Empty if two calls to one tool need different schemas."""
    tools: dict[str, Json] = {}
    for call in calls or [SIMPLE_CALL]:
        parameters = infer_schema(call["arguments"])
        for name, schema in parameters["properties"].items():
            schema["description"] = f"The {name}"
        tool = {"name": call["name"], "description": TOOL_DESCRIPTION, "parameters": parameters}
        if tools.setdefault(call["name"], tool) != tool:
            return []
    return [{"type": "function", "function": tool} for tool in tools.values()]


def assistant_message(turn: Json, format: MessageFormat, first_call_number: int = 0) -> Json:
    tool_calls = []
    for number, call in enumerate(turn.get("calls", []), start=first_call_number):
        name, arguments = call["name"], call["arguments"]
        if format.arguments_as_string:
            arguments = json.dumps(arguments, ensure_ascii=False)
        id = f"functions.{name}:{number}" if format.call_id_includes_name else f"call{number:05}"
        tool_calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
    default_content = format.empty_content if tool_calls else "Answer"
    message: Json = {"role": "assistant", "content": turn.get("content") or default_content}
    if turn.get("reasoning"):
        message |= dict.fromkeys(format.reasoning_keys, turn["reasoning"])
    if tool_calls:
        message["tool_calls"] = tool_calls
    return message


def build_messages(conversation: Json, format: MessageFormat) -> list[Json]:
    """The last message is from the user or a tool, so that it is the assistant's turn."""
    messages = [{"role": "system", "content": conversation["system"]}] if "system" in conversation else []
    call_count = 0
    for turn in conversation["turns"]:
        if not messages or messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": turn.get("user", "Question")})
        message = assistant_message(turn, format, call_count)
        messages.append(message)
        for call, tool_call in zip(turn.get("calls", []), message.get("tool_calls", []), strict=True):
            result = {
                "role": "tool",
                "tool_call_id": tool_call["id"],
                "content": call.get("result", "Result"),
            }
            if format.results_include_name:
                result["name"] = call["name"]
            messages += with_content_parts([result]) if conversation.get("parts") else [result]
            call_count += 1
    if not messages or messages[-1]["role"] != "tool":
        messages.append({"role": "user", "content": "Sequel" if conversation["turns"] else "Question"})
    return messages


def map_strings(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(member, function) for key, member in value.items()}
    if isinstance(value, list):
        return [map_strings(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def strings_in(value: Any) -> list[str]:
    found: list[str] = []
    map_strings(value, found.append)
    return found
