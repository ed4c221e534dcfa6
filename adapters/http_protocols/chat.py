"""OpenAI's chat completions. A neutral request already has this form."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.http_protocols.replies import (
    call_id_flaws,
    make_reply,
    split_stream,
    token_logprobs,
)
from llm_conformance.adapters.http_protocols.transport import ServerError

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply


def can_express(request: Body) -> bool:
    return "messages" in request


def wire_request(request: Body) -> Body:
    return request


def message_content(message: Any) -> str:
    """Takes a message or a delta. The concatenation raises TypeError unless the content is text or null."""
    return "" + (message.get("content") or "")


def message_reasoning(message: Any) -> str:
    return "" + (message.get("reasoning_content") or message.get("reasoning") or "")


def join_tool_calls(pieces: list[Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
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
    return calls, {
        "the calls' indexes do not count from 0": list(by_index) != list(range(len(by_index))),
        **call_id_flaws(calls),
        "a call's id changes between chunks": any(len(ids) > 1 for ids in ids_per_call),
        "a call's type is not function": any(
            piece.get("type") not in ("function", None, "") for piece in pieces
        ),
    }


def parse_response(response: Any) -> Reply:
    choice = response["choices"][0]
    message = choice["message"]
    pieces = [call | {"index": index} for index, call in enumerate(message.get("tool_calls") or [])]
    calls, call_flaws = join_tool_calls(pieces)
    logprobs = (choice.get("logprobs") or {}).get("content") or []
    flaws = {
        "its role is not assistant": message.get("role") != "assistant",
        "its choice's index is not 0": choice.get("index") != 0,
        **call_flaws,
        # Only a streamed chunk may omit the type.
        "a call's type is not function": any(piece.get("type") != "function" for piece in pieces),
    }
    return make_reply(
        flaws,
        text=message_content(message),
        reasoning=message_reasoning(message),
        calls=calls,
        ids=choice.get("token_ids") or [token["id"] for token in logprobs if "id" in token] or None,
        choices=len(response["choices"]),
        finish_reason=choice.get("finish_reason"),
        usage=response.get("usage"),
        logprobs=token_logprobs(logprobs),
    )


def parse_stream(content: str, content_type: str) -> Reply:
    return assemble_chunks(*split_stream(content, content_type))


def assemble_chunks(data: list[str], chunks: list[Any], framing_flaws: dict[str, Any]) -> Reply:
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or []]
    deltas = [choice["delta"] for choice in choices]
    texts = [message_content(delta) for delta in deltas]
    calls, call_flaws = join_tool_calls(
        [piece for delta in deltas for piece in delta.get("tool_calls") or []]
    )
    finishes = [index for index, choice in enumerate(choices) if choice.get("finish_reason")]
    if not finishes and "[DONE]" not in data:
        raise ServerError(f"the stream breaks off after {''.join(texts)[-200:]!r}")
    flaws = {
        **framing_flaws,
        "it does not end with one [DONE]": data[-1:] != ["[DONE]"] or "[DONE]" in data[:-1],
        "a chunk has no list of choices": any(not isinstance(chunk.get("choices"), list) for chunk in chunks),
        "its chunks have different ids": len({str(chunk.get("id")) for chunk in chunks}) > 1,
        "a choice's index is not 0": any(choice.get("index") != 0 for choice in choices),
        "its role is not assistant": any(
            delta.get("role") not in ("assistant", None, "") for delta in deltas
        ),
        "finish_reason does not come once": len(finishes) != 1,
        "text follows finish_reason": bool(finishes) and any(texts[finishes[0] + 1 :]),
        **call_flaws,
    }
    logprobs = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]
    return make_reply(
        flaws,
        text="".join(texts),
        reasoning="".join(map(message_reasoning, deltas)),
        calls=calls,
        events=len(chunks),
        finish_reason=choices[finishes[-1]]["finish_reason"] if finishes else None,
        usage=next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None),
        logprobs=token_logprobs(logprobs),
    )
