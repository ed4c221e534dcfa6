"""The OpenAI-protocol client parses every valid response, and fails quickly on invalid ones."""

import itertools
import json
import time
import urllib.parse

import pytest

pytest.importorskip("transformers")

from fakes.openai_server import json_response, serve_locally

from llm_conformance.adapters.http_protocols import transport
from llm_conformance.adapters.http_protocols.transport import ServerError
from llm_conformance.adapters.shared import client

KEY = "sk-open/sesame+1"
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8}
HELLO = json_response({"choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}}]})


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setattr(transport, "RETRY_SECONDS", (0, 0, 0))


def server_at(url, **fields):
    return {"url": url, "model": "scripted", "key_variable": "TEST_KEY", "probe_seconds": 0.3, **fields}


def chunk(choice, **fields):
    return f"data: {json.dumps({'choices': [{'index': 0, **choice}], **fields})}\n\n"


def call_chunk(**piece):
    return chunk({"delta": {"tool_calls": [{"index": 0, **piece}]}})


def read_stream(*events):
    ending = chunk({"delta": {}, "finish_reason": "stop"}) + "data: [DONE]\n\n"
    response = 200, "text/event-stream", "".join([*events, ending]).encode()
    with serve_locally(lambda *_: response) as url:
        return client.chat(server_at(url), CHAT, stream=True)


@pytest.mark.parametrize(
    "event",
    [
        chunk({"delta": {"content": ""}}),
        chunk({"delta": {"role": "assistant"}}, error=None),
        'event: ping\ndata: {"type": "ping"}\n\n',
        ": keep-alive\n\n",
        call_chunk(id="a", function={"name": "f", "arguments": "{}"}),
        call_chunk(id="a", type="function", function={"name": "f"}) + call_chunk(id=None, type=None),
    ],
    ids=["no role", "null error", "ping", "comment", "no type", "null id"],
)
def test_valid_stream_events_are_not_flaws(event):
    reply = read_stream(event, chunk({"delta": {"content": "Hello"}}))
    assert (reply["text"], reply["flaws"]) == ("Hello", [])


@pytest.mark.parametrize(
    ("event", "flaw"),
    [
        (call_chunk(id="a") + call_chunk(id="b"), "a call's id changes between chunks"),
        (call_chunk(id="a", type="tool"), "a call's type is not function"),
        (chunk({"delta": {"role": "user"}}), "its role is not assistant"),
    ],
    ids=["id", "type", "role"],
)
def test_an_invalid_chunk_field_is_reported_as_a_flaw(event, flaw):
    assert read_stream(event)["flaws"] == [flaw]


@pytest.mark.parametrize("choice", [{"text": "Hello"}, {"message": {"content": "Hello"}}])
def test_a_chat_chunk_needs_a_delta(choice):
    with pytest.raises(ServerError, match="does not follow the OpenAI protocol"):
        read_stream(chunk({"delta": {"role": "assistant"}}), chunk(choice))


@pytest.mark.parametrize(
    ("operation", "body", "choice"),
    [
        (client.chat, CHAT, {"text": "Hello"}),
        (client.chat, CHAT, {"delta": {"content": "Hello"}}),
        (client.completions, {"prompt": "a"}, {"message": {"content": "Hello"}}),
    ],
)
def test_an_unstreamed_response_needs_the_field_of_its_endpoint(operation, body, choice):
    with (
        serve_locally(lambda *_: json_response({"choices": [choice]})) as url,
        pytest.raises(ServerError, match="does not follow the OpenAI protocol"),
    ):
        operation(server_at(url), body)


@pytest.mark.parametrize("status", [408, 429, 502, 503, 504])
def test_a_gateway_error_is_retried_and_never_blamed_on_the_server(status):
    responses = itertools.chain(
        [json_response({}, status), HELLO], itertools.repeat(json_response({}, status))
    )
    with serve_locally(lambda *_: next(responses)) as url:
        server = server_at(url, worked_at_start=True)
        assert client.chat(server, CHAT)["text"] == "Hello"
        with pytest.raises(ConnectionError, match=f"HTTP {status}"):
            client.chat(server, CHAT)


def test_a_503_from_a_server_that_we_started_is_a_server_error():
    with (
        serve_locally(lambda *_: json_response({}, 503)) as url,
        pytest.raises(ServerError, match="HTTP 503"),
    ):
        client.chat(server_at(url, process=None), CHAT)


def keep_alives():
    for _ in range(100):
        time.sleep(0.05)
        yield b": keep-alive\n\n"


@pytest.mark.parametrize(
    "stall", [lambda: time.sleep(5) or HELLO, lambda: (200, "text/event-stream", keep_alives())]
)
def test_a_server_that_never_responds_is_waited_for_once(stall):
    paths = []
    with serve_locally(lambda path, *_: paths.append(path) or stall()) as url:
        server = server_at(url)
        for _ in range(3):
            with pytest.raises(TimeoutError, match=r"no response within 0\.3 s"):
                client.chat(server, CHAT)
    assert len(paths) == 2


def test_a_response_far_beyond_max_tokens_is_rejected():
    huge = json_response({"choices": [{"message": {"content": "a" * 3_000_000}}]})
    with serve_locally(lambda *_: huge) as url, pytest.raises(ServerError, match="longer than") as raised:
        client.chat(server_at(url), CHAT)
    assert len(str(raised.value)) < 200


@pytest.mark.parametrize(
    "echo",
    [
        KEY.replace("/", "\\/"),
        KEY.replace("/", "\\\\\\/"),
        KEY.replace("+", "\\u002B"),
        urllib.parse.quote_plus(KEY),
    ],
)
@pytest.mark.parametrize("status", [200, 500])
def test_an_escaped_key_is_redacted_from_errors(echo, status):
    response = status, "text/event-stream", f'data: {{"error": "bad key {echo}"}}\n\n'.encode()
    with serve_locally(lambda *_: response) as url, pytest.raises(ServerError, match=r'bad key \$TEST_KEY"'):
        client.chat(server_at(url), CHAT, stream=True)


def test_the_client_uses_no_proxy(monkeypatch):
    proxied = []
    with (
        serve_locally(lambda *_: HELLO) as url,
        serve_locally(lambda *seen: proxied.append(seen) or HELLO) as proxy,
    ):
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert client.chat(server_at(url), CHAT)["text"] == "Hello"
    assert proxied == []
