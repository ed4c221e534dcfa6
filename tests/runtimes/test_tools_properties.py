"""The properties on tools fail behind a faulty proxy, and are quiet behind a faithful one."""

import pytest
import support

pytest.importorskip("transformers")

from fakes.agent_server import FAULTS, AgentServer, constrains_output, repeats_a_prefill
from fakes.openai_server import serve_locally
from fakes.proxies import proxy
from folders.templates import on_qwen3

from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.scripted.files import scripted_folder
from llm_conformance.harness.ledger.signatures import signatures
from llm_conformance.harness.options import Effort
from llm_conformance.harness.run import session as session_module
from llm_conformance.suites.tools.shrinking import shrinker


@pytest.fixture(scope="module")
def judge():
    """One session and one address for all, which spares reading the vocabulary again."""
    fault = {}
    with serve_locally(AgentServer(scripted_folder(resolve("agent")).path)) as correct_server:
        faulty = proxy(correct_server, lambda body, forward: fault["now"](body, forward))
        with (
            serve_locally(faulty) as url,
            support.session(urls={"url": url}, effort=Effort.DEFAULT) as session,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(session_module, "write_bundle", lambda *_: None)

            def judge(property, now=lambda body, forward: forward(body)):
                fault["now"] = now
                return support.judge(session, "agent", "url", property)

            yield judge


def test_a_faithful_proxy_is_quiet(judge):
    results = [judge(each) for each in ("tools.parse", "tools.prompt", "chat.prefill")]
    assert [(each.status, each.findings) for each in results] == [("pass", [])] * 3
    assert results[0].cases > 40 and "output-constrained" not in results[0].outcomes.not_judged


@pytest.mark.parametrize(("property", "claim", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_proxy_is_found(judge, property, claim, fault):
    result = judge(property, fault)
    assert result.status == "fail", result.reason
    assert claim in [finding.claim for finding in result.findings]


def test_a_prefill_may_come_back_before_the_answer(judge):
    assert judge("chat.prefill", repeats_a_prefill).status == "pass"


def test_a_script_that_was_not_followed_is_counted_and_is_no_finding(judge):
    result = judge("tools.parse", constrains_output)
    assert result.status == "pass" and 0 < result.outcomes.not_judged["output-constrained"] < result.cases


def test_llama_server_parses_what_the_template_writes(monkeypatch):
    monkeypatch.setattr(session_module, "write_bundle", lambda *_: None)
    with support.session() as session:
        result = support.judge(session, "agent", "llama.cpp", "tools.parse")
    assert (result.status, result.outcomes.left_out) == ("known", ["stream-interval"]), result.reason
    assert result.outcomes.held > 15


@pytest.mark.nightly
def test_the_search_finds_llama_servers_faults(tmp_path):
    with support.session(no_known=True, effort=Effort.DEFAULT) as session:
        result = support.judge(
            session, on_qwen3(tmp_path / "coder", "Qwen3-Coder"), "llama.cpp", "tools.parse"
        )
    assert {each.kind for each in result.findings} == {"changes calls", "changes content"}
    assert all(each.reproduced for each in result.findings)


def test_the_shrinker_keeps_what_fails_and_a_calls_own_keys():
    response = {
        "content": "Here",
        "calls": [
            {"name": "f", "arguments": {}},
            {"name": "g", "arguments": {"name": ["x", "a  b"], "n": 1}},
        ],
    }
    smallest = shrinker(100)(
        response, lambda candidates: candidates[0] if "  " in str(candidates[0]) else None
    )
    assert smallest == {"calls": [{"name": "g", "arguments": {"name": ["  "]}}]}


def test_the_node_signature_takes_its_own_fault_and_no_other():
    signature = signatures()["node"](at=r"calls\.\d+\.arguments\.\w+", value=r"\A\s", differs=["calls"])
    padded, plain = ({"calls": [{"name": "f", "arguments": {"word": word}}]} for word in (" b", "a"))
    right = padded | {"content": ""}
    assert signature.without(padded) == plain
    assert signature.matches(padded, right, right | plain)
    assert not signature.matches(plain, right, right | plain)
    assert not signature.matches(padded, right, plain | {"content": "x"})
    assert not signature.matches(padded, right, "ServerError: HTTP 500")
