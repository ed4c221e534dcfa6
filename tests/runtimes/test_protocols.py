"""Through each protocol, the server properties pass behind a correct gateway and fail behind a faulty one."""

import re

import pytest
import support

pytest.importorskip("transformers")

from fakes.full_server import FullServer
from fakes.gateway import gateway
from fakes.models import small_agent_folder
from fakes.openai_server import serve_locally

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.files import scripted_folder
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.harness.run import session as session_module
from llm_conformance.reports.clients import client_verdicts

CHATS = ("chat", "responses", "messages")
OPENAI = ("chat", "completions")


def unchanged(value):
    return value


def without(*names):
    return lambda body: {name: value for name, value in body.items() if name not in names}


def replacing(pattern, new):
    return lambda content: re.sub(pattern, new, content.decode()).encode()


@pytest.fixture(scope="module")
def judge():
    """`request` changes what the chat server receives, and `response` what the gateway returns."""
    folder, current = small_agent_folder(), {}
    server = FullServer(scripted_folder(resolve_model_argument(str(folder))).path)
    through_gateway = gateway(
        lambda path, body, headers: server(path, body and current["request"](body), headers)
    )

    def respond(*arguments):
        status, content_type, content = through_gateway(*arguments)
        return status, content_type, current["response"](content)

    with serve_locally(respond) as url, pytest.MonkeyPatch.context() as patch:
        sessions = {
            name: support.session(urls={"url": url}, protocols=(name,)) for name in (*CHATS, "completions")
        }
        patch.setattr(session_module, "write_bundle", lambda *_: None)

        def judge(protocol, property, request=unchanged, response=unchanged):
            current.update(request=request, response=response)
            return support.judge(sessions[protocol], folder, "url", property)

        yield judge
        for session in sessions.values():
            session.__exit__()


@pytest.mark.parametrize("protocol", [*CHATS, "completions"])
def test_a_correct_gateway_passes(judge, protocol):
    results = [judge(protocol, property) for property in select_property_ids(["serve", "tools"])]
    assert {
        cell.property: cell.findings or cell.reason
        for cell in results
        if cell.status not in ("pass", "unsupported")
    } == {}
    not_judged = {cell.property for cell in results if cell.status == "unsupported"}
    assert not_judged - {"serve.consistency", "serve.context", "serve.reference"} == {
        "messages": {"serve.logprobs"},
        "completions": {"serve.schema", "tools.choice", "tools.parse", "tools.prompt"},
    }.get(protocol, set())
    assert [verdict.status for verdict in client_verdicts(results)] == (
        [] if protocol == "completions" else ["works"]
    )


# property, claim, the protocols that have it, and the fault
REQUEST_FAULTS = [
    ("serve.schema", "schema applies", CHATS, without("response_format")),
    ("tools.choice", "required", CHATS, without("tool_choice")),
    ("tools.choice", "one call", CHATS, without("parallel_tool_calls")),
    ("serve.sampling", "distribution", (*CHATS, "completions"), lambda body: body | {"top_k": 4}),
    (
        "serve.sampling",
        "temperature",
        ["messages"],
        lambda body: body | {"temperature": int(body.get("temperature", 0) > 0)},
    ),
    ("serve.sampling", "presence_penalty", ["completions"], without("presence_penalty", "seed", "n")),
    (
        "serve.logprobs",
        "values",
        ("chat", "responses"),
        lambda body: body | ({"top_logprobs": 2} if "logprobs" in body else {}),
    ),
    (
        "serve.prompt",
        "roles",
        ("chat", "responses"),
        lambda body: (
            body | {"messages": [m for m in body.get("messages", []) if m["role"] != "developer"]}
            if "messages" in body
            else body
        ),
    ),
]


def another_template_without_developer(body):
    kept = [message for message in body.get("messages", []) if message["role"] != "developer"]
    return body | {"messages": [{"role": "user", "content": "Rules"}, *kept]} if kept else body


REQUEST_FAULTS += [
    (property, "developer message", ("chat", "responses"), another_template_without_developer)
    for property in ("serve.prompt", "tools.prompt")
]
RESPONSE_FAULTS = [
    (
        "tools.parse",
        "well formed",
        ["messages"],
        replacing(r'"content": \[.*\](?=.*"stop_reason": "max_tokens")', '"content": null'),
    ),
    ("serve.logprobs", "values", ("chat", "responses"), replacing(r'"logprob": -1\.', '"logprob": -0.')),
    ("serve.logprobs", "bytes", ("chat", "responses"), replacing(r"\[195\]", "[239, 191, 189]")),
    ("serve.schema", "valid instance", CHATS, replacing(r'word\\": 1\}', r'word\\": 2}')),
    ("serve.stop", "max_tokens", ["responses"], replacing('"status": "incomplete"', '"status": "completed"')),
    (
        "serve.stop",
        "stop sequence named",
        ["messages"],
        replacing('"stop_reason": "stop_sequence"', '"stop_reason": "end_turn"'),
    ),
    ("serve.text", "accepted by the SDK", ["responses"], replacing(r', "content_index": 0', "")),
    ("tools.parse", "well formed", ["messages"], replacing(r"event: content_block_stop\n.*\n\n", "")),
]


def each_protocol(faults):
    return [
        pytest.param(*fault[:2], name, fault[3], id=f"{fault[1]}-{name}")
        for fault in faults
        for name in fault[2]
    ]


@pytest.mark.parametrize(("property", "claim", "protocol", "fault"), each_protocol(REQUEST_FAULTS))
def test_a_server_that_changes_the_request_fails(judge, property, claim, protocol, fault):
    result = judge(protocol, property, request=fault)
    assert claim in [finding.claim for finding in result.findings if finding.status == "fail"], result.reason


@pytest.mark.parametrize(("property", "claim", "protocol", "fault"), each_protocol(RESPONSE_FAULTS))
def test_a_gateway_that_changes_the_response_fails(judge, property, claim, protocol, fault):
    result = judge(protocol, property, response=fault)
    assert claim in [finding.claim for finding in result.findings if finding.status == "fail"], result.reason


def test_a_stream_that_the_sdk_rejects_breaks_the_client(judge):
    fault = replacing(r', "content_index": 0', "")
    results = [judge("responses", "serve.text", response=fault), judge("responses", "tools.parse")]
    [verdict] = client_verdicts(results)
    assert (verdict.client, verdict.status, "openai SDK" in verdict.detail) == ("Responses", "breaks", True)
