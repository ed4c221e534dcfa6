"""The client of OpenAI-protocol servers reads what the protocol allows, and gives up on the rest early."""

import itertools
import json
import os
import subprocess
import time
import urllib.parse

import pytest

pytest.importorskip("transformers")

from fakes.openai_server import as_json, listening

from llm_conformance.adapters.shared import client, transport
from llm_conformance.adapters.shared.served import request_sh
from llm_conformance.adapters.shared.transport import ServerError

KEY = "sk-open/sesame+1"
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 8}
HELLO = as_json({"choices": [{"index": 0, "message": {"role": "assistant", "content": "Hello"}}]})


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setattr(transport, "RETRY_SECONDS", (0, 0, 0))


def server_at(url, **more):
    return {"url": url, "model": "scripted", "key_variable": "TEST_KEY", "probe_seconds": 0.3, **more}


def chunk(choice, **more):
    return f"data: {json.dumps({'choices': [{'index': 0, **choice}], **more})}\n\n"


def call_chunk(**piece):
    return chunk({"delta": {"tool_calls": [{"index": 0, **piece}]}})


def read_stream(*events):
    ending = chunk({"delta": {}, "finish_reason": "stop"}) + "data: [DONE]\n\n"
    answer = 200, "text/event-stream", "".join([*events, ending]).encode()
    with listening(lambda *_: answer) as url:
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
def test_what_the_protocol_allows_in_a_stream_is_no_flaw(event):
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
def test_a_wrong_field_of_a_chunk_is_a_flaw(event, flaw):
    assert read_stream(event)["flaws"] == [flaw]


@pytest.mark.parametrize("choice", [{"text": "Hello"}, {"message": {"content": "Hello"}}])
def test_a_chat_chunk_needs_a_delta(choice):
    with pytest.raises(ServerError, match="not of the protocol"):
        read_stream(chunk({"delta": {"role": "assistant"}}), chunk(choice))


@pytest.mark.parametrize(
    ("operation", "body", "choice"),
    [
        (client.chat, CHAT, {"text": "Hello"}),
        (client.chat, CHAT, {"delta": {"content": "Hello"}}),
        (client.completions, {"prompt": "a"}, {"message": {"content": "Hello"}}),
    ],
)
def test_a_whole_answer_needs_the_field_of_its_route(operation, body, choice):
    with (
        listening(lambda *_: as_json({"choices": [choice]})) as url,
        pytest.raises(ServerError, match="not of the protocol"),
    ):
        operation(server_at(url), body)


@pytest.mark.parametrize("status", [408, 429, 502, 503, 504])
def test_a_gateways_status_is_retried_and_is_never_the_servers_answer(status):
    answers = itertools.chain([as_json({}, status), HELLO], itertools.repeat(as_json({}, status)))
    with listening(lambda *_: next(answers)) as url:
        server = server_at(url, generated=True)
        assert client.chat(server, CHAT)["text"] == "Hello"
        with pytest.raises(ConnectionError, match=f"HTTP {status}"):
            client.chat(server, CHAT)


def test_a_server_that_we_started_answers_for_its_own_503():
    with listening(lambda *_: as_json({}, 503)) as url, pytest.raises(ServerError, match="HTTP 503"):
        client.chat(server_at(url, process=None), CHAT)


def keep_alives():
    for _ in range(100):
        time.sleep(0.05)
        yield b": keep-alive\n\n"


@pytest.mark.parametrize(
    "stall", [lambda: time.sleep(5) or HELLO, lambda: (200, "text/event-stream", keep_alives())]
)
def test_a_server_that_never_answers_is_waited_for_once(stall):
    paths = []
    with listening(lambda path, *_: paths.append(path) or stall()) as url:
        server = server_at(url)
        for _ in range(3):
            with pytest.raises(TimeoutError, match=r"no answer within 0\.3 s"):
                client.chat(server, CHAT)
    assert len(paths) == 2


def test_an_answer_far_beyond_max_tokens_is_given_up():
    huge = as_json({"choices": [{"message": {"content": "a" * 3_000_000}}]})
    with listening(lambda *_: huge) as url, pytest.raises(ServerError, match="longer than") as raised:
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
def test_an_escaped_key_is_taken_out_of_errors(echo, status):
    answer = status, "text/event-stream", f'data: {{"error": "bad key {echo}"}}\n\n'.encode()
    with listening(lambda *_: answer) as url, pytest.raises(ServerError, match=r'bad key \$TEST_KEY"'):
        client.chat(server_at(url), CHAT, stream=True)


def test_neither_the_client_nor_request_sh_uses_a_proxy(tmp_path, monkeypatch):
    proxied = []
    with listening(lambda *_: HELLO) as url, listening(lambda *seen: proxied.append(seen) or HELLO) as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert client.chat(server_at(url), CHAT)["text"] == "Hello"
        script = request_sh(server_at(url), client.chat, CHAT)["request.sh"]
        curl = subprocess.run(
            ["sh", "-c", script], env=os.environ | {"HOME": str(tmp_path)}, capture_output=True
        )
    assert (b"Hello" in curl.stdout, proxied) == (True, [])
