"""The one client of /v1/chat/completions and /v1/completions. Each server's adapter borrows it."""

from __future__ import annotations

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.transport import ServerError, fetch, sent, watched, without_key

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply


def path_of(request: Body) -> str:
    return "/chat/completions" if "messages" in request else "/completions"


def body_of(server: dict[str, Any], request: Body) -> Body:
    return {
        "model": server["model"],
        **{name: value for name, value in request.items() if name != "hangs_up"},
    }


def ask(server: dict[str, Any], request: Body) -> Reply:
    kind, content = fetch(server, path_of(request), body_of(server, request))
    chat = "messages" in request
    try:
        text = without_key(server, content.decode())
        reply = streamed(text, kind, chat) if request.get("stream") else whole(json.loads(text), chat)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        said = without_key(server, content.decode(errors="replace"))
        raise ServerError(
            f"the answer is not of the protocol ({type(error).__name__}): {said[:200]}"
        ) from None
    return json.loads(without_key(server, json.dumps(reply)))  # a stream may send the key in pieces


def content_of(message: Any) -> str:
    """Of a message or a delta. Anything but a text or null raises TypeError."""
    return "" + (message.get("content") or "")


def reasoning_of(message: Any) -> str:
    return "" + (message.get("reasoning_content") or message.get("reasoning") or "")


def calls_of(pieces: list[Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """The calls, and their flaws. A stream sends a call in pieces, whose texts a client joins by index."""
    grouped: dict[Any, list[Any]] = {}
    for piece in pieces:
        grouped.setdefault(piece.get("index"), []).append(piece)
    calls = []
    for own in grouped.values():
        call = {key: next((each[key] for each in own if each.get(key)), None) for key in ("id", "type")}
        for key in ("name", "arguments"):
            call[key] = "".join((each.get("function") or {}).get(key) or "" for each in own)
        calls.append(call)
    ids = [{each.get("id") for each in own} - {None, ""} for own in grouped.values()]
    flaws = {
        "the calls' indexes do not count from 0": list(grouped) != list(range(len(grouped))),
        "a call has no id of its own": len({call["id"] for call in calls} - {None}) < len(calls),
        "a call's id changes between chunks": any(len(each) > 1 for each in ids),
        "a call's type is not function": any(
            each.get("type") not in ("function", None, "") for each in pieces
        ),
    }
    return calls, [flaw for flaw, found in flaws.items() if found]


def whole(answer: Any, chat: bool) -> Reply:
    [choice] = answer["choices"]
    message = choice["message"] if chat else {"content": choice["text"]}
    pieces = [each | {"index": at} for at, each in enumerate(message.get("tool_calls") or [])]
    calls, call_flaws = calls_of(pieces)
    scored = (choice.get("logprobs") or {}).get("content") or []
    flaws = {
        "its role is not assistant": chat and message.get("role") != "assistant",
        "its choice's index is not 0": choice.get("index") != 0,
        # Only a chunk may leave the type out.
        "a call's type is not function": not all(each.get("type") for each in pieces),
    }
    return {
        "text": content_of(message),
        "reasoning": reasoning_of(message),
        "calls": calls,
        "ids": choice.get("token_ids") or [each["id"] for each in scored if "id" in each] or None,
        "events": 1,
        "finish_reason": choice.get("finish_reason"),
        "usage": answer.get("usage"),
        "flaws": [flaw for flaw, found in flaws.items() if found] + call_flaws,
    }


def streamed(content: str, kind: str, chat: bool) -> Reply:
    # An event ends at an empty line. One that has no data, or is named ping, keeps the connection alive.
    *blocks, unfinished = re.sub("\r\n?", "\n", content).split("\n\n")
    blocks = [block for block in blocks if not re.search("(?m)^event: ?ping$", block)]
    events = ["\n".join(lines) for block in blocks if (lines := re.findall("(?m)^data: ?(.*)", block))]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    for chunk in chunks:
        if chunk.get("error"):
            raise ServerError(f"the stream has an error event: {json.dumps(chunk['error'])}")
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or []]
    deltas = [each["delta"] if chat else {"content": each["text"]} for each in choices]
    texts = [content_of(each) for each in deltas]
    calls, call_flaws = calls_of([piece for each in deltas for piece in each.get("tool_calls") or []])
    ends = [at for at, each in enumerate(choices) if each.get("finish_reason")]
    if not ends and "[DONE]" not in events:
        raise ServerError(f"the stream breaks off after {''.join(texts)[-200:]!r}")
    flaws = {
        "its type is not text/event-stream": not kind.startswith("text/event-stream"),
        "its last event is not closed by an empty line": "data:" in unfinished,
        "it does not end with one [DONE]": events[-1:] != ["[DONE]"] or "[DONE]" in events[:-1],
        "a chunk has no list of choices": any(not isinstance(chunk.get("choices"), list) for chunk in chunks),
        "its chunks have different ids": len({str(chunk.get("id")) for chunk in chunks}) > 1,
        "a choice's index is not 0": any(each.get("index") != 0 for each in choices),
        "its role is not assistant": any(each.get("role") not in ("assistant", None, "") for each in deltas),
        "finish_reason does not come once": len(ends) != 1,
        "text follows finish_reason": bool(ends) and any(texts[ends[0] + 1 :]),
    }
    return {
        "text": "".join(texts),
        "reasoning": "".join(map(reasoning_of, deltas)),
        "calls": calls,
        "ids": None,
        "events": len(chunks),
        "finish_reason": choices[ends[-1]]["finish_reason"] if ends else None,
        "usage": next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None),
        "flaws": [flaw for flaw, found in flaws.items() if found] + call_flaws,
    }


@operation(roles.Server.chat, calls="POST /v1/chat/completions")
def chat(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    with watched(server):
        return ask(server, request | {"stream": stream})


@operation(roles.Server.completions, calls="POST /v1/completions")
def completions(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    with watched(server):
        return ask(server, request | {"stream": stream})


def ask_or_hang_up(server: dict[str, Any], request: Body) -> Reply | None:
    if not request.get("hangs_up"):
        return ask(server, request)
    with sent(server, path_of(request), body_of(server, request)) as connection:
        if request["stream"]:
            with connection.getresponse() as response:
                response.read(1)
    return None


@operation(roles.Server.in_turn, calls="a series of requests to /v1")
def in_turn(server: dict[str, Any], requests: list[Body]) -> list[Reply]:
    with watched(server):
        return [reply for request in requests if (reply := ask_or_hang_up(server, request))]


@operation(roles.Server.at_once, calls="a set of concurrent requests to /v1")
def at_once(server: dict[str, Any], requests: list[Body]) -> list[Reply]:
    with watched(server), ThreadPoolExecutor(len(requests)) as pool:
        return list(filter(None, pool.map(ask_or_hang_up, [server] * len(requests), requests)))
