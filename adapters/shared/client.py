"""The client for /v1/chat/completions and /v1/completions, which every server adapter shares.

The `flaws` of a reply are the server's violations of the protocol. Ledger entries match their exact wording.
"""

from __future__ import annotations

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.transport import (
    ServerError,
    fetch,
    health_checks,
    open_request,
    redact_api_key,
)

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply


def endpoint_path(request: Body) -> str:
    return "/chat/completions" if "messages" in request else "/completions"


def http_body(server: dict[str, Any], request: Body) -> Body:
    """Adds the model's name, and removes `hangs_up`, which is an instruction to this client."""
    fields = {name: value for name, value in request.items() if name != "hangs_up"}
    return {"model": server["model"], **fields}


def send_request(server: dict[str, Any], request: Body) -> Reply:
    content_type, content = fetch(server, endpoint_path(request), http_body(server, request))
    is_chat = "messages" in request
    try:
        text = redact_api_key(server, content.decode())
        if request.get("stream"):
            reply = parse_stream(text, content_type, is_chat)
        else:
            reply = parse_response(json.loads(text), is_chat)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        text = redact_api_key(server, content.decode(errors="replace"))
        raise ServerError(
            f"the response does not follow the OpenAI protocol ({type(error).__name__}): {text[:200]}"
        ) from None
    return json.loads(redact_api_key(server, json.dumps(reply)))  # a stream may send the key in pieces


def message_content(message: Any) -> str:
    """Takes a message or a delta. The concatenation raises TypeError unless the content is text or null."""
    return "" + (message.get("content") or "")


def message_reasoning(message: Any) -> str:
    return "" + (message.get("reasoning_content") or message.get("reasoning") or "")


def join_tool_calls(pieces: list[Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """Joins the streamed pieces of tool calls by their index. Returns the calls and their flaws."""
    by_index: dict[Any, list[Any]] = {}
    for piece in pieces:
        by_index.setdefault(piece.get("index"), []).append(piece)
    calls = []
    for group in by_index.values():
        call = {key: next((piece[key] for piece in group if piece.get(key)), None) for key in ("id", "type")}
        for key in ("name", "arguments"):
            call[key] = "".join((piece.get("function") or {}).get(key) or "" for piece in group)
        calls.append(call)
    ids_per_call = [{piece.get("id") for piece in group} - {None, ""} for group in by_index.values()]
    flaws = {
        "the calls' indexes do not count from 0": list(by_index) != list(range(len(by_index))),
        "a call has no id of its own": len({call["id"] for call in calls} - {None}) < len(calls),
        "a call's id changes between chunks": any(len(ids) > 1 for ids in ids_per_call),
        "a call's type is not function": any(
            piece.get("type") not in ("function", None, "") for piece in pieces
        ),
    }
    return calls, [flaw for flaw, found in flaws.items() if found]


def parse_response(response: Any, is_chat: bool) -> Reply:
    """Parses a response that was not streamed."""
    [choice] = response["choices"]
    message = choice["message"] if is_chat else {"content": choice["text"]}
    pieces = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or [])]
    calls, call_flaws = join_tool_calls(pieces)
    logprobs = (choice.get("logprobs") or {}).get("content") or []
    flaws = {
        "its role is not assistant": is_chat and message.get("role") != "assistant",
        "its choice's index is not 0": choice.get("index") != 0,
        # Only a streamed chunk may omit the type.
        "a call's type is not function": not all(piece.get("type") for piece in pieces),
    }
    return {
        "text": message_content(message),
        "reasoning": message_reasoning(message),
        "calls": calls,
        "ids": choice.get("token_ids") or [token["id"] for token in logprobs if "id" in token] or None,
        "events": 1,
        "finish_reason": choice.get("finish_reason"),
        "usage": response.get("usage"),
        "flaws": [flaw for flaw, found in flaws.items() if found] + call_flaws,
    }


def parse_stream(content: str, content_type: str, is_chat: bool) -> Reply:
    # An event ends at an empty line. An event without data, or one named ping, is only a keep-alive.
    *blocks, unfinished = re.sub("\r\n?", "\n", content).split("\n\n")
    blocks = [block for block in blocks if not re.search("(?m)^event: ?ping$", block)]
    events = ["\n".join(lines) for block in blocks if (lines := re.findall("(?m)^data: ?(.*)", block))]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    for chunk in chunks:
        if chunk.get("error"):
            raise ServerError(f"the stream has an error event: {json.dumps(chunk['error'])}")
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or []]
    deltas = [choice["delta"] if is_chat else {"content": choice["text"]} for choice in choices]
    texts = [message_content(delta) for delta in deltas]
    calls, call_flaws = join_tool_calls(
        [piece for delta in deltas for piece in delta.get("tool_calls") or []]
    )
    finishes = [index for index, choice in enumerate(choices) if choice.get("finish_reason")]
    if not finishes and "[DONE]" not in events:
        raise ServerError(f"the stream breaks off after {''.join(texts)[-200:]!r}")
    flaws = {
        "its type is not text/event-stream": not content_type.startswith("text/event-stream"),
        "its last event is not closed by an empty line": "data:" in unfinished,
        "it does not end with one [DONE]": events[-1:] != ["[DONE]"] or "[DONE]" in events[:-1],
        "a chunk has no list of choices": any(not isinstance(chunk.get("choices"), list) for chunk in chunks),
        "its chunks have different ids": len({str(chunk.get("id")) for chunk in chunks}) > 1,
        "a choice's index is not 0": any(choice.get("index") != 0 for choice in choices),
        "its role is not assistant": any(
            delta.get("role") not in ("assistant", None, "") for delta in deltas
        ),
        "finish_reason does not come once": len(finishes) != 1,
        "text follows finish_reason": bool(finishes) and any(texts[finishes[0] + 1 :]),
    }
    return {
        "text": "".join(texts),
        "reasoning": "".join(map(message_reasoning, deltas)),
        "calls": calls,
        "ids": None,
        "events": len(chunks),
        "finish_reason": choices[finishes[-1]]["finish_reason"] if finishes else None,
        "usage": next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None),
        "flaws": [flaw for flaw, found in flaws.items() if found] + call_flaws,
    }


@operation(roles.Server.chat, calls="POST /v1/chat/completions")
def chat(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    with health_checks(server):
        return send_request(server, request | {"stream": stream})


@operation(roles.Server.completions, calls="POST /v1/completions")
def completions(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    with health_checks(server):
        return send_request(server, request | {"stream": stream})


def send_or_cancel(server: dict[str, Any], request: Body) -> Reply | None:
    """With `hangs_up`, the client disconnects at once, or after the first byte of a stream."""
    if not request.get("hangs_up"):
        return send_request(server, request)
    with open_request(server, endpoint_path(request), http_body(server, request)) as connection:
        if request["stream"]:
            with connection.getresponse() as response:
                response.read(1)
    return None


@operation(roles.Server.in_turn, calls="a series of requests to /v1")
def in_turn(server: dict[str, Any], requests: list[Body]) -> list[Reply]:
    """Sends the requests sequentially."""
    with health_checks(server):
        return [reply for request in requests if (reply := send_or_cancel(server, request))]


@operation(roles.Server.at_once, calls="a set of concurrent requests to /v1")
def at_once(server: dict[str, Any], requests: list[Body]) -> list[Reply]:
    """Sends the requests concurrently."""
    with health_checks(server), ThreadPoolExecutor(len(requests)) as pool:
        return list(filter(None, pool.map(send_or_cancel, [server] * len(requests), requests)))
