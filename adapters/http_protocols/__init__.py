"""The protocols that servers speak. Each module turns a neutral request into its wire format, and parses
the replies.

A neutral request is a chat-completions body, or a completions body. `adapters.values.Body` lists the further
keys that it may have. The `flaws` of a reply are the server's violations of the protocol. Ledger entries
match their exact wording.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llm_conformance.adapters.http_protocols import chat, completions, messages, responses
from llm_conformance.adapters.http_protocols.replies import CLIENT_KEYS


class HttpProtocol(NamedTuple):
    path: str
    can_express: Any  # whether it has a form for everything in a neutral request
    wire_request: Any
    parse_response: Any
    parse_stream: Any


PROTOCOLS = {
    "chat": HttpProtocol(
        "/chat/completions", chat.can_express, chat.wire_request, chat.parse_response, chat.parse_stream
    ),
    "completions": HttpProtocol(
        "/completions",
        completions.can_express,
        completions.wire_request,
        completions.parse_response,
        completions.parse_stream,
    ),
    "responses": HttpProtocol(
        "/responses",
        responses.can_express,
        responses.wire_request,
        responses.parse_response,
        responses.parse_stream,
    ),
    "messages": HttpProtocol(
        "/messages",
        messages.can_express,
        messages.wire_request,
        messages.parse_response,
        messages.parse_stream,
    ),
}


def protocol_name_of(request: dict[str, Any]) -> str:
    return request.get("protocol") or ("chat" if "messages" in request else "completions")


def wire_body(request: dict[str, Any]) -> dict[str, Any]:
    """What the server receives for a neutral request, apart from the model's name."""
    body = PROTOCOLS[protocol_name_of(request)].wire_request(request)
    return {name: value for name, value in body.items() if name not in CLIENT_KEYS} | request.get(
        "native", {}
    )
