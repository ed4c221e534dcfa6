"""What the protocols' parsers share."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.http_protocols.transport import ServerError

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Reply

# Keys of a neutral request that no server receives.
CLIENT_KEYS = ("protocol", "hangs_up", "may_refuse", "shows_reasoning", "searches_context", "native")


def make_reply(flaws: dict[str, Any], **fields: Any) -> Reply:
    """`flaws` maps a description of each way to violate the protocol to a value that is truthy if the
    response does.
    """
    defaults: Any = {"text": "", "reasoning": "", "calls": [], "ids": None, "events": 1, "choices": 1}
    defaults |= dict.fromkeys(("finish_reason", "stop_string", "usage", "logprobs", "refused"))
    return defaults | fields | {"flaws": [flaw for flaw, found in flaws.items() if found]}


def split_stream(content: str, content_type: str) -> tuple[list[str], list[Any], dict[str, Any]]:
    """Returns the data of each server-sent event, those that are JSON, and the flaws of their framing."""
    # An event ends at an empty line. An event without data, or one named ping, is only a keep-alive.
    *blocks, unfinished = re.sub("\r\n?", "\n", content).split("\n\n")
    blocks = [block for block in blocks if not re.search("(?m)^event: ?ping$", block)]
    for block in blocks:
        if re.search("(?m)^event: ?error$", block):
            raise ServerError(f"the stream has an error event: {block.partition('data:')[2].strip()}")
    data = ["\n".join(lines) for block in blocks if (lines := re.findall("(?m)^data: ?(.*)", block))]
    events = [json.loads(text) for text in data if text != "[DONE]"]
    for event in events:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            error = event.get("error") or (event.get("response") or {}).get("error") or event
            raise ServerError(f"the stream has an error event: {json.dumps(error)}")
    flaws = {
        "its type is not text/event-stream": not content_type.startswith("text/event-stream"),
        "its last event is not closed by an empty line": "data:" in unfinished,
    }
    return data, events, flaws


def call_id_flaws(calls: list[dict[str, Any]]) -> dict[str, Any]:
    return {"a call has no id of its own": len({call["id"] for call in calls} - {None, ""}) < len(calls)}


def token_logprobs(entries: Any) -> list[dict[str, Any]] | None:
    """From the form that chat completions and Responses share.

    Of two tokens with one text, the best stays.
    """
    return [
        {
            "token": entry.get("token"),
            "logprob": entry.get("logprob"),
            "bytes": entry.get("bytes"),
            "top": {top.get("token"): top.get("logprob") for top in (entry.get("top_logprobs") or [])[::-1]},
            "is_in_other_form": entry.get("is_in_other_form", False),
        }
        for entry in entries or []
    ] or None


def text_of_parts(content: Any) -> list[str]:
    """The texts of a neutral message's content."""
    return [part["text"] for part in content] if isinstance(content, list) else [content or ""]


def has_only(request: dict[str, Any], fields: tuple[str, ...]) -> bool:
    """Apart from the fields that every protocol has a form for, or can do without."""
    everywhere = ("messages", "max_tokens", "temperature", "top_p", "stream", "stream_options", "tools")
    optional = ("tool_choice", "parallel_tool_calls", "chat_template_kwargs")
    return set(request) <= {*everywhere, *optional, *CLIENT_KEYS, *fields}
