"""The HTTP client that every server adapter shares. adapters/http_protocols has the wire formats."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.http_protocols import PROTOCOLS, protocol_name_of, wire_body
from llm_conformance.adapters.http_protocols.replies import make_reply
from llm_conformance.adapters.http_protocols.transport import (
    ServerError,
    fetch,
    health_checks,
    open_request,
    redact_api_key,
)
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply


# The statuses with which a server says that it cannot do what a request asks for.
REFUSAL_STATUSES = (400, 404, 409, 413, 415, 422)


def endpoint_path(request: Body) -> str:
    return PROTOCOLS[protocol_name_of(request)].path


def http_body(server: dict[str, Any], request: Body) -> Body:
    return {"model": server["model"], **wire_body(request)}


def send_request(server: dict[str, Any], request: Body, seconds: float | None = None) -> Reply:
    name, stream = protocol_name_of(request), bool(request.get("stream"))
    if request.get("searches_context"):
        server = server | {"searches_context": True}
    try:
        content_type, content = fetch(server, endpoint_path(request), http_body(server, request), seconds)
    except ServerError as error:
        if error.code == 400 and "max_output_tokens" in str(error) and request["max_tokens"] < 16:
            raise NotImplementedError("short-output-limit") from None  # the protocol allows that minimum
        if request.get("may_refuse") and error.code in REFUSAL_STATUSES:
            return make_reply({}, refused=str(error))
        raise
    try:
        text, protocol = redact_api_key(server, content.decode()), PROTOCOLS[name]
        reply = (
            protocol.parse_stream(text, content_type) if stream else protocol.parse_response(json.loads(text))
        )
        if reply["choices"] > request.get("n", 1):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        text = redact_api_key(server, content.decode(errors="replace"))
        owner = "Anthropic" if name == "messages" else "OpenAI"
        raise ServerError(
            f"the response does not follow the {owner} protocol ({type(error).__name__}): {text[:200]}"
        ) from None
    reply["raw"] = {"protocol": name, "stream": stream, "type": content_type, "content": text}
    return json.loads(redact_api_key(server, json.dumps(reply)))  # a stream may send the key in pieces


def send_checked(server: dict[str, Any], request: Body, protocol: str, stream: bool) -> Reply:
    with health_checks(server):
        return send_request(server, request | {"protocol": protocol, "stream": stream})


@operation(roles.Server.chat, calls="POST /v1/chat/completions")
def chat(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    return send_checked(server, request, "chat", stream)


@operation(roles.Server.completions, calls="POST /v1/completions")
def completions(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    return send_checked(server, request, "completions", stream)


@operation(roles.Server.responses, calls="POST /v1/responses")
def responses(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    return send_checked(server, request, "responses", stream)


@operation(roles.Server.messages, calls="POST /v1/messages")
def messages(server: dict[str, Any], request: Body, stream: bool = False) -> Reply:
    return send_checked(server, request, "messages", stream)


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


@operation(roles.Server.invalid_json, calls="a POST whose JSON is cut off")
def status_for_invalid_json(server: dict[str, Any], protocol: str) -> int:
    text = json.dumps({"model": server["model"]})[:-1]
    with (
        health_checks(server),
        open_request(server, PROTOCOLS[protocol].path, text) as connection,
        connection.getresponse() as response,
    ):
        return response.status
