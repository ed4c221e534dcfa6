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
    try:
        reply = streamed(content.decode(), kind) if request.get("stream") else whole(json.loads(content))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        said = without_key(server, content.decode(errors="replace"))
        raise ServerError(
            f"the answer is not of the protocol ({type(error).__name__}): {said[:200]}"
        ) from None
    return json.loads(without_key(server, json.dumps(reply)))


def texts_of(choice: Any) -> tuple[str, str]:
    """The content and the reasoning, of a whole answer or of a chunk."""
    message = choice.get("delta", choice.get("message"))
    if message is None:
        return "" + (choice["text"] or ""), ""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return "" + (message.get("content") or ""), "" + (reasoning or "")


def calls_of(choices: list[Any]) -> dict[Any, dict[str, Any]]:
    """By their index. A stream sends a call in pieces, whose texts a client joins."""
    calls: dict[Any, dict[str, Any]] = {}
    for choice in choices:
        for at, piece in enumerate(choice.get("delta", choice.get("message", {})).get("tool_calls") or []):
            index = piece.get("index") if "delta" in choice else at
            call = calls.setdefault(index, {"id": None, "type": None, "name": "", "arguments": ""})
            call |= {key: call[key] or piece.get(key) for key in ("id", "type")}
            for key in ("name", "arguments"):
                call[key] += (piece.get("function") or {}).get(key) or ""
    return calls


def flaws_in(calls: dict[Any, dict[str, Any]]) -> list[str]:
    flaws = {
        "the calls' indexes do not count from 0": list(calls) != list(range(len(calls))),
        "a call has no id of its own": len({call["id"] for call in calls.values()} - {None, ""}) < len(calls),
        "a call's type is not function": any(call["type"] != "function" for call in calls.values()),
    }
    return [flaw for flaw, found in flaws.items() if found]


def whole(answer: Any) -> Reply:
    [choice] = answer["choices"]
    text, reasoning = texts_of(choice)
    scored = (choice.get("logprobs") or {}).get("content") or []
    flaws = {
        "its role is not assistant": "message" in choice and choice["message"].get("role") != "assistant",
        "its choice's index is not 0": choice.get("index") != 0,
    }
    return {
        "text": text,
        "reasoning": reasoning,
        "calls": list(calls_of([choice]).values()),
        "ids": choice.get("token_ids") or [each["id"] for each in scored if "id" in each] or None,
        "events": 1,
        "finish_reason": choice.get("finish_reason"),
        "usage": answer.get("usage"),
        "flaws": [flaw for flaw, found in flaws.items() if found] + flaws_in(calls_of([choice])),
    }


def streamed(content: str, kind: str) -> Reply:
    # An event ends at an empty line. One that has no data is a comment, or keeps the connection alive.
    *blocks, unfinished = re.sub("\r\n?", "\n", content).split("\n\n")
    events = ["\n".join(lines) for block in blocks if (lines := re.findall("(?m)^data: ?(.*)", block))]
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    for chunk in chunks:
        if "error" in chunk:
            raise ServerError(f"the stream has an error event: {json.dumps(chunk['error'])}")
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or []]
    pieces, thoughts = [texts_of(each)[0] for each in choices], [texts_of(each)[1] for each in choices]
    ends = [at for at, each in enumerate(choices) if each.get("finish_reason")]
    if not ends and "[DONE]" not in events:
        raise ServerError(f"the stream breaks off after {''.join(pieces)[-200:]!r}")
    flaws = {
        "its type is not text/event-stream": not kind.startswith("text/event-stream"),
        "its last event is not closed by an empty line": "data:" in unfinished,
        "it does not end with one [DONE]": events[-1:] != ["[DONE]"] or "[DONE]" in events[:-1],
        "a chunk has no list of choices": any(not isinstance(chunk.get("choices"), list) for chunk in chunks),
        "its chunks have different ids": len({str(chunk.get("id")) for chunk in chunks}) > 1,
        "a choice's index is not 0": any(each.get("index") != 0 for each in choices),
        "no delta has the role": "delta" in choices[0]
        and not any(each["delta"].get("role") for each in choices),
        "finish_reason does not come once": len(ends) != 1,
        "text follows finish_reason": bool(ends) and any(pieces[ends[0] + 1 :]),
    }
    return {
        "text": "".join(pieces),
        "reasoning": "".join(thoughts),
        "calls": list(calls_of(choices).values()),
        "ids": None,
        "events": len(chunks),
        "finish_reason": choices[ends[-1]]["finish_reason"] if ends else None,
        "usage": next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None),
        "flaws": [flaw for flaw, found in flaws.items() if found] + flaws_in(calls_of(choices)),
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
