"""Anthropic's Messages API, which Claude Code speaks."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.http_protocols.replies import (
    call_id_flaws,
    has_only,
    make_reply,
    split_stream,
    text_of_parts,
)
from llm_conformance.adapters.http_protocols.transport import ServerError

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply

FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "tool_use": "tool_calls",
}
MIN_THINKING_BUDGET = 1024  # max_tokens must exceed it


def can_express(request: Body) -> bool:
    """There is one system prompt, and an empty one is the same as none. A server may combine neighbouring
    messages of one role.
    """
    roles = [message["role"] for message in request.get("messages", [])]
    turns = roles[1:] if roles[:1] == ["system"] else roles
    repeats = any(
        turns[index : index + 2] in (["user"] * 2, ["assistant"] * 2) for index in range(len(turns))
    )
    return (
        has_only(request, ("stop", "top_k", "response_format"))
        and request.get("response_format", {}).get("type") != "json_object"
        and turns[:1] == ["user"]
        and (roles[0] != "system" or bool(request["messages"][0]["content"]))
        and not (repeats or {"system", "developer"} & set(turns))
    )


def text_blocks(content: Any) -> list[Any]:
    return [{"type": "text", "text": text} for text in text_of_parts(content) if text]


def content_blocks(message: Any) -> list[Any]:
    content = message.get("content")
    if message["role"] == "tool":
        result = text_blocks(content) if isinstance(content, list) else content
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": result}]
    blocks = text_blocks(content)
    if reasoning := message.get("reasoning_content"):
        blocks.insert(0, {"type": "thinking", "thinking": reasoning, "signature": ""})
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def wire_messages(messages: list[Any]) -> list[Any]:
    """Tool results, and the user's text after them, are blocks of one user message."""
    turns: list[Any] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if turns and turns[-1]["role"] == role and isinstance(turns[-1]["content"], list):
            turns[-1]["content"] += content_blocks(message)
        elif message.keys() == {"role", "content"} and isinstance(message["content"], str):
            turns.append(dict(message))
        else:
            turns.append({"role": role, "content": content_blocks(message)})
    return turns


def wire_tool_choice(request: Body) -> dict[str, Any]:
    choice = request.get("tool_choice", "auto")
    if isinstance(choice, dict):
        wire = {"type": "tool", "name": choice["function"]["name"]}
    else:
        wire = {"type": "any" if choice == "required" else choice}
    if request.get("parallel_tool_calls") is False:
        wire["disable_parallel_tool_use"] = True
    return wire


def wire_request(request: Body) -> Body:
    messages, body = request["messages"], dict[str, Any]()
    if messages[0]["role"] == "system":
        body["system"], messages = messages[0]["content"], messages[1:]
    body["messages"] = wire_messages(messages)
    unchanged = ("max_tokens", "temperature", "top_p", "top_k", "stream")
    body |= {name: request[name] for name in unchanged if name in request}
    if stop := request.get("stop"):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if "tools" in request:
        body["tools"] = [
            {"input_schema" if key == "parameters" else key: value for key, value in tool["function"].items()}
            for tool in request["tools"]
        ]
    if request.keys() & {"tool_choice", "parallel_tool_calls"}:
        body["tool_choice"] = wire_tool_choice(request)
    if format := request.get("response_format"):
        body["output_config"] = {"format": {"type": "json_schema", "schema": format["json_schema"]["schema"]}}
    if request.get("shows_reasoning"):  # otherwise a server need not return it
        body["thinking"] = {"type": "enabled", "budget_tokens": MIN_THINKING_BUDGET}
        body["max_tokens"] += MIN_THINKING_BUDGET
    return body


def assemble_blocks(message: Any, blocks: list[Any], flaws: dict[str, Any]) -> Reply:
    calls = [
        {
            "id": block.get("id"),
            "type": "function",
            "name": block["name"],
            "arguments": block.get("partial_json") or json.dumps(block.get("input"), ensure_ascii=False),
        }
        for block in blocks
        if block["type"] == "tool_use"
    ]
    usage = message.get("usage") or {}
    prompt, completion = usage.get("input_tokens"), usage.get("output_tokens")
    if prompt is not None:  # input_tokens leaves out those that came from the cache, or went into it
        prompt += (usage.get("cache_read_input_tokens") or 0) + (
            usage.get("cache_creation_input_tokens") or 0
        )
    reason = message.get("stop_reason")
    return make_reply(
        flaws | {"its role is not assistant": message.get("role") != "assistant"} | call_id_flaws(calls),
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        reasoning="".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
        calls=calls,
        finish_reason=FINISH_REASONS.get(reason, reason),
        stop_string=message.get("stop_sequence") if reason == "stop_sequence" else None,
        usage={
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": (prompt or 0) + (completion or 0),
        },
    )


def parse_response(message: Any) -> Reply:
    flaws = {"its content is not a list": not isinstance(message["content"], list)}
    return assemble_blocks(message, message["content"] or [], flaws)


def parse_stream(content: str, content_type: str) -> Reply:
    _, events, flaws = split_stream(content, content_type)
    events = [event for event in events if event["type"] != "ping"]
    message: Any = {"usage": {}}
    blocks: dict[Any, Any] = {}
    started, open_blocks, has_stray_event = [], set(), False
    for event in events:
        index = event.get("index")
        if event["type"] in ("message_start", "message_delta"):
            update = event.get("message") or event["delta"] | {"usage": event.get("usage")}
            counts = {name: count for name, count in (update.get("usage") or {}).items() if count is not None}
            message |= update | {"usage": message["usage"] | counts}
        elif event["type"] == "content_block_start":
            # As in the SDK, a block that is started again keeps its text.
            blocks.setdefault(index, {"text": "", "thinking": ""} | event["content_block"])
            started.append(index)
            open_blocks.add(index)
        elif event["type"].startswith("content_block"):
            has_stray_event |= index not in open_blocks
            for key in {"text", "thinking", "partial_json"} & event.get("delta", {}).keys():
                blocks[index][key] = blocks[index].get(key, "") + event["delta"][key]
            if event["type"] == "content_block_stop":
                open_blocks.discard(index)
    types = [event["type"] for event in events]
    if "message_delta" not in types and "message_stop" not in types:
        text = "".join(block["text"] for block in blocks.values())
        raise ServerError(f"the stream breaks off after {text[-200:]!r}")
    flaws |= {
        "it does not start with one message_start": types[0] != "message_start"
        or "message_start" in types[1:],
        "it does not end with message_delta and message_stop": types[-2:]
        != ["message_delta", "message_stop"],
        "the blocks' indexes do not count from 0": started != list(range(len(started))),
        "an event belongs to a block that is not open": has_stray_event,
        "a block is never stopped": open_blocks,
    }
    reply = assemble_blocks(message, list(blocks.values()), flaws)
    reply["events"] = len(events)
    return reply
