"""Expands a conversation from the short form that test cases store into OpenAI-style messages and tools.

docs/tools.md describes the form. User messages and tool definitions are filled in.
"""

import json
from dataclasses import dataclass
from typing import Any

from llm_conformance.fixtures.formats.messages import developer_as_system, with_content_parts
from llm_conformance.suites.shared.json_schemas import is_valid, with_definitions_at_root

Json = dict[str, Any]
# A tool's schema is derived from its call. It makes these two parameters optional and an enum.
OPTIONAL_PARAMETER, ENUM_PARAMETER, ENUM_VALUES = "zone", "mode", ["fast", "slow"]
DEFAULT_DESCRIPTION = 'Finds "é" <&>'  # template engines escape these characters differently
PLAIN_DESCRIPTION = "Finds"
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
    developer_is_system: bool = False
    json_separators: tuple[str, str] = (", ", ": ")  # of arguments as a string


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


def parameters_schema(call: Json) -> Json:
    """Each argument has its schema from `schemas` if that accepts it, and otherwise an inferred one.

    So a call stays valid however it is shrunk. A schema without an argument is an optional parameter.
    """
    arguments, parameters = call["arguments"], infer_schema(call["arguments"])
    for name, schema in call.get("schemas", {}).items():
        if name not in arguments or is_valid(arguments[name], schema):
            parameters["properties"][name] = schema
    for name, schema in parameters["properties"].items():
        parameters["properties"][name] = schema | {"description": f"The {name}"}
    if call.get("closed"):
        parameters["additionalProperties"] = False
    return with_definitions_at_root(parameters)


def tools_for(calls: list[Json], description: str = DEFAULT_DESCRIPTION) -> list[Json]:
    """Tool definitions that fit the calls. Empty if two calls to one tool need different schemas."""
    tools: dict[str, Json] = {}
    for call in calls or [SIMPLE_CALL]:
        tool = {"name": call["name"], "description": description, "parameters": parameters_schema(call)}
        if tools.setdefault(call["name"], tool) != tool:
            return []
    return [{"type": "function", "function": tool} for tool in tools.values()]


def tools_of(conversation: Json) -> list[Json]:
    return tools_for(calls_in(conversation), conversation.get("description", DEFAULT_DESCRIPTION))


def assistant_message(turn: Json, format: MessageFormat, first_call_number: int = 0) -> Json:
    tool_calls = []
    for number, call in enumerate(turn.get("calls", []), start=first_call_number):
        name, arguments = call["name"], call["arguments"]
        if format.arguments_as_string:
            arguments = json.dumps(arguments, ensure_ascii=False, separators=format.json_separators)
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
        messages += map(dict, turn.get("before", []))
        follows_result = bool(messages) and messages[-1]["role"] == "tool"
        if "user" in turn or not (follows_result or turn.get("unprompted")):
            messages.append({"role": "user", "content": turn.get("user", "Question")})
        message, results = assistant_message(turn, format, call_count), list[Json]()
        for call, tool_call in zip(turn.get("calls", []), message.get("tool_calls", []), strict=True):
            result = {
                "role": "tool",
                "tool_call_id": tool_call["id"],
                "content": call.get("result", "Result"),
            }
            if format.results_include_name:
                result["name"] = call["name"]
            results += with_content_parts([result]) if conversation.get("parts") else [result]
        messages += [message, *(reversed(results) if turn.get("results_reversed") else results)]
        call_count += len(results)
    messages += map(dict, conversation.get("after", []))
    if not messages or messages[-1]["role"] not in ("tool", "user"):
        messages.append({"role": "user", "content": "Sequel" if conversation["turns"] else "Question"})
    return developer_as_system(messages) if format.developer_is_system else messages


def in_usual_order(conversation: Json) -> Json:
    """The conversation with only alternating turns, and results in the order of their calls."""
    unusual = ("before", "user", "unprompted", "results_reversed")
    turns = [
        {key: value for key, value in turn.items() if key not in unusual} for turn in conversation["turns"]
    ]
    return {key: value for key, value in conversation.items() if key != "after"} | {"turns": turns}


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
