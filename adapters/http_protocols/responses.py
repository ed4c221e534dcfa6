"""OpenAI's Responses API, which Codex speaks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.http_protocols.replies import (
    call_id_flaws,
    has_only,
    make_reply,
    split_stream,
    text_of_parts,
    token_logprobs,
)
from llm_conformance.adapters.http_protocols.transport import ServerError

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply

FINAL_EVENTS = ("response.completed", "response.incomplete")
ITEM_EVENT_PREFIXES = (
    "response.output_",
    "response.content_part",
    "response.function_call",
    "response.reasoning",
)


def can_express(request: Body) -> bool:
    """Items do not show where one assistant message ends and the next begins."""
    roles = [message["role"] for message in request.get("messages", [])]
    has_two_in_a_row = any(roles[index : index + 2] == ["assistant"] * 2 for index in range(len(roles)))
    return has_only(request, ("response_format", "logprobs", "top_logprobs")) and not has_two_in_a_row


def input_items(message: Any) -> list[Any]:
    role, content = message["role"], message.get("content")
    parts = [{"type": "input_text", "text": text} for text in text_of_parts(content)]
    if role == "tool":
        output = parts if isinstance(content, list) else content
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}]
    if role != "assistant":
        return [{"type": "message", "role": role, "content": parts if isinstance(content, list) else content}]
    items: list[Any] = []
    if reasoning := message.get("reasoning_content"):
        thought = [{"type": "reasoning_text", "text": reasoning}]
        items.append({"type": "reasoning", "id": "rs_1", "summary": [], "content": thought})
    if content or not message.get("tool_calls"):
        items.append({"type": "message", "role": role, "content": "".join(text_of_parts(content))})
    calls = message.get("tool_calls", [])
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]


def wire_request(request: Body) -> Body:
    messages, body = request["messages"], dict[str, Any]()
    # Empty instructions are the same as none, so an empty system message is sent as an item.
    if messages[0]["role"] == "system" and isinstance(messages[0]["content"], str) and messages[0]["content"]:
        body["instructions"], messages = messages[0]["content"], messages[1:]
    body["input"] = [item for message in messages for item in input_items(message)]
    body["max_output_tokens"] = request["max_tokens"]
    unchanged = ("temperature", "top_p", "stream", "parallel_tool_calls", "top_logprobs", "tool_choice")
    body |= {name: request[name] for name in unchanged if name in request}
    if "tools" in request:
        body["tools"] = [{"type": "function", **tool["function"]} for tool in request["tools"]]
    if isinstance(choice := request.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **choice["function"]}
    if format := request.get("response_format"):
        body["text"] = {"format": {"type": format["type"], **format.get("json_schema", {})}}
    if request.get("logprobs"):
        body["include"] = ["message.output_text.logprobs"]
    return body


def assemble_items(response: Any, items: list[Any], flaws: dict[str, Any]) -> Reply:
    """The text, the reasoning and the calls come from `items`, and the rest from `response`."""
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    thoughts = [
        item.get("content") or item.get("summary") or [] for item in items if item["type"] == "reasoning"
    ]
    calls = [
        {"id": item.get("call_id"), "type": "function", "name": item["name"], "arguments": item["arguments"]}
        for item in items
        if item["type"] == "function_call"
    ]
    usage = response.get("usage") or {}
    finished = "tool_calls" if calls else "stop"
    return make_reply(
        flaws | call_id_flaws(calls),
        text="".join(part.get("text", "") for part in parts),
        reasoning="".join(part["text"] for thought in thoughts for part in thought),
        calls=calls,
        finish_reason={"completed": finished, "incomplete": "length"}.get(
            response["status"], response["status"]
        ),
        usage={
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
            "total_tokens": usage.get("total_tokens"),
        },
        logprobs=token_logprobs([entry for part in parts for entry in part.get("logprobs") or []]),
    )


def parse_response(response: Any) -> Reply:
    roles = [item.get("role") for item in response["output"] if item["type"] == "message"]
    return assemble_items(
        response, response["output"], {"its role is not assistant": set(roles) - {"assistant"}}
    )


def parse_stream(content: str, content_type: str) -> Reply:
    """As Codex reads a stream: text from the deltas, and calls from the finished items."""
    _, events, flaws = split_stream(content, content_type)

    def of_type(name: str) -> list[Any]:
        return [event for event in events if event["type"] == f"response.{name}"]

    deltas = of_type("output_text.delta")
    text = "".join(delta["delta"] for delta in deltas)
    if not (final := [event for event in events if event["type"] in FINAL_EVENTS]):
        raise ServerError(f"the stream breaks off after {text[-200:]!r}")
    response, numbers = final[-1]["response"], [event.get("sequence_number") for event in events]
    indexes = [event.get("output_index") for event in events if event["type"].startswith(ITEM_EVENT_PREFIXES)]
    added = [event.get("output_index") for event in of_type("output_item.added")]
    streamed = assemble_items(response, [event["item"] for event in of_type("output_item.done")], {})
    whole = assemble_items(response, response["output"] or [], {})
    flaws |= {
        "it does not start with response.created": events[0]["type"] != "response.created",
        "its final content is not a list": not isinstance(response["output"], list),
        "events follow its final event": events[-1] is not final[0],
        "an event has no sequence_number": None in numbers,
        "its sequence numbers do not rise": None not in numbers and numbers != sorted(set(numbers)),
        "an item's event has no output_index": None in indexes,
        "the items' indexes do not count from 0": None not in added and added != list(range(len(added))),
        "an event belongs to an item that was not added": None not in indexes and set(indexes) - set(added),
        "its final text differs from the streamed text": whole["text"].strip() != text.strip(),
        "its final calls differ from the streamed calls": whole["calls"] != streamed["calls"],
    }
    logprobs = token_logprobs([entry for delta in deltas for entry in delta.get("logprobs") or []])
    reply = assemble_items(response, [event["item"] for event in of_type("output_item.done")], flaws)
    reply["text"], reply["events"], reply["logprobs"] = text, len(events), logprobs
    return reply
