"""The tools properties fail behind a faulty proxy, and pass behind a correct one."""

import pytest
import support

pytest.importorskip("transformers")

from fakes.agent_server import FAULTS, AgentServer, constrains_output, repeats_a_prefill
from fakes.models import small_agent_folder
from fakes.openai_server import serve_locally
from fakes.proxies import proxy
from folders.templates import link_qwen3_with_template

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.files import scripted_folder
from llm_conformance.harness.ledger.signatures import signature_classes_by_name
from llm_conformance.harness.options import Effort
from llm_conformance.harness.run import session as session_module
from llm_conformance.suites.tools.shrinking import json_shrinker


@pytest.fixture(scope="module")
def judge():
    """All tests share one session and one URL, so that the vocabulary is read only once."""
    folder, current = small_agent_folder(), {}
    with serve_locally(
        AgentServer(scripted_folder(resolve_model_argument(str(folder))).path)
    ) as correct_server:
        faulty = proxy(correct_server, lambda body, forward: current["fault"](body, forward))
        with (
            serve_locally(faulty) as url,
            support.session(urls={"url": url}, protocols=("chat",), effort=Effort.DEFAULT) as session,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(session_module, "write_bundle", lambda *_: None)

            def judge(property, fault=lambda body, forward: forward(body)):
                current["fault"] = fault
                return support.judge(session, folder, "url", property)

            yield judge


def test_a_correct_proxy_passes(judge):
    results = [judge(property) for property in ("tools.parse", "tools.prompt", "chat.prefill")]
    assert [(cell.status, cell.findings) for cell in results] == [("pass", [])] * 3
    assert results[0].cases > 40 and "output-constrained" not in results[0].outcomes.not_judged


@pytest.mark.parametrize(("property", "claim", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_proxy_fails(judge, property, claim, fault):
    result = judge(property, fault)
    assert result.status == "fail", result.reason
    assert claim in [finding.claim for finding in result.findings]


def test_a_conversation_without_a_user_message_is_echoed(judge, monkeypatch):
    calls = [{"name": "look_up", "arguments": {}, "result": result} for result in ('{"n": 1}', "Result")]
    conversation = {"turns": [{"calls": calls, "unprompted": True}], "description": "Finds"}
    monkeypatch.setattr("llm_conformance.suites.tools.test_served.CONVERSATIONS_TO_ECHO", [conversation])
    assert judge("tools.prompt").status == "pass"
    *_, fault = FAULTS["changes_a_tool_result"]
    assert conversation in [finding.input for finding in judge("tools.prompt", fault).findings]


def test_a_server_may_repeat_a_prefill_before_the_output(judge):
    assert judge("chat.prefill", repeats_a_prefill).status == "pass"


def test_constrained_output_is_counted_as_not_judged(judge):
    result = judge("tools.parse", constrains_output)
    assert result.status == "pass" and 0 < result.outcomes.not_judged["output-constrained"] < result.cases


def test_llama_server_parses_what_the_template_renders(monkeypatch):
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)
    with support.session(protocols=("chat",)) as session:
        result = support.judge(session, "agent", "llama.cpp", "tools.parse")
    assert (result.status, result.outcomes.left_out) == ("known", ["stream-interval"]), result.reason
    assert result.outcomes.held > 15


@pytest.mark.nightly
def test_the_search_finds_llama_servers_faults(tmp_path):
    with support.session(no_known=True, effort=Effort.DEFAULT) as session:
        result = support.judge(
            session, link_qwen3_with_template(tmp_path / "coder", "Qwen3-Coder"), "llama.cpp", "tools.parse"
        )
    assert {finding.kind for finding in result.findings} == {"changes calls", "changes content"}
    assert all(finding.reproduced for finding in result.findings)


def test_the_shrinker_keeps_the_trigger_and_the_required_keys_of_a_call():
    turn = {
        "content": "Here",
        "calls": [
            {"name": "f", "arguments": {}},
            {"name": "g", "arguments": {"name": ["x", "a  b"], "n": 1}},
        ],
    }
    smallest = json_shrinker(100)(
        turn, lambda candidates: candidates[0] if "  " in str(candidates[0]) else None
    )
    assert smallest == {"calls": [{"name": "g", "arguments": {"name": ["  "]}}]}


def test_the_node_signature_matches_only_its_own_fault():
    signature = signature_classes_by_name()["node"](
        at=r"calls\.\d+\.arguments\.\w+", value=r"\A\s", differs=["calls"]
    )
    padded, plain = ({"calls": [{"name": "f", "arguments": {"word": word}}]} for word in (" b", "a"))
    expected = padded | {"content": ""}
    assert signature.without_trigger(padded) == plain
    assert signature.matches(padded, expected, expected | plain)
    assert not signature.matches(plain, expected, expected | plain)
    assert not signature.matches(padded, expected, plain | {"content": "x"})
    assert not signature.matches(padded, expected, "ServerError: HTTP 500")
