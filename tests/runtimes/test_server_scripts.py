"""A server's script exits 1 while the fault is there and 0 without it, on a public model if possible."""

import inspect
import io
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import support

pytest.importorskip("transformers")

from fakes import agent_server, proxies
from fakes.openai_server import CorrectServer, json_response, serve_locally

from llm_conformance.adapters.http_protocols import chat, completions, replies
from llm_conformance.fixtures.conversions.public_model import HUB_ID, public_model
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.fixtures.scripted.files import scripted_folder
from llm_conformance.harness.options import Effort
from llm_conformance.harness.repro.server import judging, narrowing, public, public_server
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase
from llm_conformance.harness.repro.server.reading import reading_for
from llm_conformance.harness.repro.server.violations import RESPONSE_VIOLATION_CHECKS, STREAM_VIOLATION_CHECKS
from llm_conformance.harness.workers.handles import PipelineStep
from llm_conformance.suites.shared.server import responses, samples, schema_outputs
from llm_conformance.suites.tools import outputs


def forward_unchanged(body, forward):
    return forward(body)


@contextmanager
def deployment(model, server_class):
    """Yields a function that judges a property behind a faulty proxy, and then repairs the proxy."""
    current = {}
    with serve_locally(server_class(scripted_folder(resolve_model_argument(model)).path)) as correct_server:
        faulty = proxies.proxy(correct_server, lambda body, forward: current["fault"](body, forward))
        with serve_locally(faulty) as url:

            def find(property, fault):
                current["fault"] = fault
                with support.session(
                    urls={"url": url}, protocols=("chat", "completions"), effort=Effort.DEFAULT
                ) as session:
                    result = support.judge(session, model, "url", property)
                current["fault"] = forward_unchanged
                assert result.findings, result.reason
                return [(finding, session.options.out / finding.repro) for finding in result.findings]

            yield find


@pytest.fixture(scope="module")
def find_in_server():
    with deployment("llama32", CorrectServer) as find:
        yield find


@pytest.fixture(scope="module")
def find_in_agent():
    with deployment("agent", agent_server.AgentServer) as find:
        yield find


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr(public_server, "public_model", lambda: pytest.fail("the public model was requested"))


def run(*command, **environ):
    return subprocess.run(command, env=os.environ | environ, capture_output=True, text=True)


def assert_scripts_judge_correctly(found):
    for finding, bundle in found:
        assert finding.reproduced is not False, (bundle / "evidence.txt").read_text()
        repaired = run(sys.executable, bundle / "repro.py")
        assert repaired.returncode == 0, repaired.stdout + repaired.stderr


@pytest.mark.nightly
@pytest.mark.parametrize(("property", "claim", "fault"), proxies.FAULTS.values(), ids=proxies.FAULTS)
def test_the_script_of_a_server_fault(find_in_server, no_download, property, claim, fault):
    assert_scripts_judge_correctly(find_in_server(property, fault))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("property", "claim", "fault"), agent_server.FAULTS.values(), ids=agent_server.FAULTS
)
def test_the_script_of_a_tool_fault(find_in_agent, no_download, property, claim, fault):
    assert_scripts_judge_correctly(find_in_agent(property, fault))


@pytest.mark.nightly
def test_a_script_can_cancel_a_request(find_in_server):
    def fails_after_a_cancelled_request(body, forward):
        """Of the requests in a series, only those that follow a cancelled one are streamed."""
        status, content_type, content = forward(body)
        return status, content_type, content.replace(b"online", b"offline") if body.get("stream") else content

    found = find_in_server("serve.concurrent", fails_after_a_cancelled_request)
    assert any("def cancelled_" in (bundle / "repro.py").read_text() for _, bundle in found)
    assert_scripts_judge_correctly(found)


def test_a_script_is_short_says_what_the_model_generates_and_uses_no_proxy(find_in_server, no_download):
    def fails_on_a_stop_string(body, forward):
        return json_response({"error": '"""\n\x1b[2J'}, 500) if "stop" in body else forward(body)

    found, proxied = find_in_server("serve.usage", fails_on_a_stop_string), []
    assert_scripts_judge_correctly(found)
    _, bundle = found[0]
    source = (bundle / "repro.py").read_text(encoding="ascii")
    assert [file.name for file in bundle.glob("*.py")] == ["repro.py"] and source.count("\n") <= 45
    assert 'make the test model generate the tokens "A" " online"' in source
    assert (bundle / "evidence.txt").read_text().startswith("request ")

    with serve_locally(lambda *seen: proxied.append(seen) or json_response({})) as url:
        environ = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), url.removesuffix("/v1"))
        environ |= {"no_proxy": "", "NO_PROXY": ""}
        assert run(sys.executable, bundle / "repro.py", **environ).returncode == 0
        assert "A online" in run("sh", bundle / "request.sh", **environ).stdout
    assert proxied == []


def test_known_faults_and_warnings_say_what_was_run(no_download):
    with support.session() as session:
        findings = support.judge(session, "phi3", "llama.cpp", "serve.stop").findings
    assert {finding.status for finding in findings} == {"known", "warn"}
    for finding in findings:
        evidence = (session.options.out / finding.repro / "evidence.txt").read_text()
        assert finding.reproduced is None
        assert (
            "yes: this failure occurred in the run" in evidence and "but not run, since this is" in evidence
        )


def stop_findings():
    with support.session(no_known=True, effort=Effort.DEFAULT) as session:
        findings = support.judge(session, "llama32", "llama.cpp", "serve.stop").findings
    assert findings and all(finding.reproduced for finding in findings)
    return [session.options.out / finding.repro for finding in findings]


@pytest.mark.nightly
def test_without_the_public_model_the_scripted_one_stays(monkeypatch):
    monkeypatch.setattr(public_server, "public_model", lambda: None)
    assert all("rare words" in (bundle / "repro.py").read_text() for bundle in stop_findings())


@pytest.mark.nightly
def test_stop_faults_move_to_the_public_model_and_are_confirmed_only_once(monkeypatch):
    if public_model() is None:
        pytest.skip(f"{HUB_ID} cannot be fetched")
    stop_findings()
    monkeypatch.setattr(
        public_server.PublicServer, "_ask_server", lambda *_: pytest.fail("the outcome was not cached")
    )
    for bundle in stop_findings():
        assert "SmolLM2" in (bundle / "serve.sh").read_text()
        assert "rare words" not in (bundle / "repro.py").read_text()
        assert json.loads((bundle / "case.json").read_bytes())["model"] == "llama32"


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("runtime", "property", "entry"),
    [
        ("llama.cpp", "serve.schema", "llama-cpp-ignores-json-object"),
        ("llama.cpp", "serve.sampling", "llama-cpp-counts-one-choice"),
        ("llama.cpp", "serve.logprobs", "llama-cpp-completion-logprobs-have-the-chat-form"),
        ("transformers", "serve.prompt", "transformers-serve-ignores-previous-response-id"),
    ],
)
def test_an_ignored_field_moves_to_the_public_model(runtime, property, entry):
    if public_model() is None:
        pytest.skip(f"{HUB_ID} cannot be fetched")
    with support.session(effort=Effort.DEFAULT) as session:
        findings = support.judge(session, "smollm2", runtime, property).findings
    finding = next(finding for finding in findings if finding.known and finding.known["id"] == entry)
    bundle = session.options.out / finding.repro
    assert "SmolLM2" in (bundle / "serve.sh").read_text()
    assert "rare words" not in (bundle / "repro.py").read_text()


@pytest.mark.parametrize(
    ("stop", "moved"),
    [(" https", " autumn"), ("ttp", "utum"), ("line ht", "mmer au"), (" https#", " autumn#"), ("#", "#")],
)
def test_a_stop_string_keeps_its_position_among_the_tokens(stop, moved):
    assert public._moved_stop(stop, ["A", " online", " https"], ["spring", " summer", " autumn"]) == moved


@pytest.mark.parametrize("suffix_length", [0, 5])
def test_a_scripted_prompt_can_be_read_back(suffix_length):
    words, ids = control_words_of(resolve_model_argument("llama32")), [32, 2930, 0, 128009]
    prompt = words.prompt_for(ids, suffix_length)
    assert words.read_prompt(prompt) == (ids, "")
    assert words.read_prompt(f"{prompt} online") == (ids, " online")
    assert words.read_prompt("Say") == words.read_prompt("") == ([], "")


def test_the_templates_name_functions_that_exist():
    existing = {name for module in (responses, outputs, samples, schema_outputs) for name in vars(module)}
    assert {*judging.READERS, *judging.LIST_READERS, *narrowing.JSON_TEXTS} <= existing
    case_lines = re.findall(r"(?m)^ +case (.*?)(?: if |:$)", inspect.getsource(narrowing))
    relations = set(re.findall(r'"(\w+)"', " ".join(case_lines)))
    suites = "".join(file.read_text() for file in (support.ROOT / "suites").rglob("*.py"))
    assert relations and relations <= set(re.findall(r"def (\w+)", suites))


@pytest.mark.parametrize(
    ("wrong", "right"), [("Fine", '{"word": 1}'), ("Fine", ""), ('{"word": 7.5}', '{"word": 1}')]
)
def test_a_narrowed_schema_check_tells_the_wrong_text_from_a_right_one(wrong, right):
    tested = Exchange("chat", [{}], (PipelineStep(schema_outputs.text_and_ending, {}),))
    relation = schema_outputs.lets_nothing_invalid_through
    check = narrowing.narrow_check(ServerCase({}, tested, {"generated": wrong}, relation, {"text": wrong}))
    verdicts = [
        eval(check.condition, {"actual": text, "expected": check.expected}) for text in (wrong, right)
    ]
    assert verdicts == [False, True]


CALL = {"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGE = {"role": "assistant", "tool_calls": [CALL]}
CORRECT = {
    "id": "b",
    "choices": [{"index": 0, "message": MESSAGE, "delta": MESSAGE, "text": "", "finish_reason": "stop"}],
}


@pytest.mark.parametrize(
    ("stream", "checks"), [(False, RESPONSE_VIOLATION_CHECKS), (True, STREAM_VIOLATION_CHECKS)]
)
def test_a_correct_response_passes_the_check_for_each_violation(stream, checks):
    content = f"data: {json.dumps(CORRECT)}\n\ndata: [DONE]\n\n" if stream else json.dumps(CORRECT)
    for wording, (_, expression, expected) in checks.items():
        assert f'"{wording}"' in "".join(map(inspect.getsource, (chat, completions, replies)))
        variables = {"json": json, "re": re, "reply": io.BytesIO(content.encode())}
        exec("\n".join(reading_for("chat", stream, False).lines_for(expression, "reply")), variables)
        assert eval(expression, variables) == expected, wording


def test_a_wrong_status_for_invalid_json_is_reported_once_with_a_short_script(tmp_path):
    with support.session(out=tmp_path) as session:
        result = support.judge(session, "agent", "llama.cpp", "serve.text")
    [finding] = [each for each in result.findings if each.claim == "invalid JSON"]
    assert (finding.status, finding.actual) == ("warn", 500)
    assert len((tmp_path / finding.repro / "repro.py").read_text().splitlines()) <= 45
