"""agreement.logits compares a runtime's port of an architecture with transformers, and names the cause."""

from types import SimpleNamespace

import pytest
import support

from llm_conformance.adapters.mlx_lm.port_template import port_script
from llm_conformance.adapters.roles import Port, Twin
from llm_conformance.adapters.torchtune.templates import repro_script_for_port
from llm_conformance.fixtures.twins.architectures import shrink, shrink_to_first_layers
from llm_conformance.harness.options import Effort
from llm_conformance.harness.repro.in_worker import run_file
from llm_conformance.harness.repro.literals import literal
from llm_conformance.harness.repro.templates import assemble
from llm_conformance.suites.model import ports
from llm_conformance.suites.model.measure import logit_error
from llm_conformance.suites.model.ports import TOKENS
from llm_conformance.suites.model.variations import variations


@pytest.fixture(scope="module")
def session():
    with support.session(effort=Effort.DEFAULT, no_known=True) as session:
        yield session


@pytest.fixture
def judge(session, monkeypatch):
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
    return lambda name: support.judge(session, f"tiny:{name}", "mlx-lm", "agreement.logits")


def test_a_right_port_passes_with_changed_settings_too(judge):
    result = judge("qwen3")
    assert (result.status, result.findings) == ("pass", [])
    assert result.cases > 5


def test_a_difference_names_its_setting_and_layer_and_hides_no_other(judge):
    findings = {finding.input: finding for finding in judge("glm").findings}
    assert (
        "partial_rotary_factor has no effect. The difference starts in layer 0"
        in findings["published"].summary
    )
    assert findings["rope_type=yarn"].actual["cause"] == "ignores the setting"


def test_a_refused_checkpoint_is_still_compared_in_its_published_form(judge):
    result = judge("granite")
    assert [(finding.input, finding.kind) for finding in result.findings] == [("saved", "raises TypeError")]
    assert result.outcomes.held > 5


@pytest.mark.parametrize(
    ("is_broken", "claim"),
    [
        (lambda case: True, "published form"),
        (lambda case: "rms_norm_eps" in case["change"], "changed setting"),
    ],
)
def test_a_checkpoint_that_does_not_load_is_a_finding(judge, monkeypatch, is_broken, claim):
    """Such a checkpoint gets the config of a model with another width."""
    right = ports._Comparison.case

    def case(comparison, name):
        case = right(comparison, name)
        return case | {"declared": case["change"] | {"intermediate_size": 64}} if is_broken(case) else case

    monkeypatch.setattr(ports._Comparison, "case", case)
    result = judge("qwen3")
    assert result.status == "fail"
    assert {(finding.claim, finding.kind) for finding in result.findings} == {(claim, "raises ValueError")}


def test_torchtune_is_compared_in_the_published_form(session, monkeypatch):
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
    assert support.judge(session, "tiny:qwen2", "torchtune", "agreement.logits").status == "pass"
    [finding] = support.judge(session, "tiny:mistral", "torchtune", "agreement.logits").findings
    assert finding.actual["cause"] == "needs sliding_window"


@pytest.mark.parametrize(
    ("runtime", "template"), [("mlx-lm", port_script), ("torchtune", repro_script_for_port)]
)
def test_the_script_exits_0_on_a_right_port(session, tmp_path, runtime, template):
    worker, case = session.runtime(runtime), {"change": {}, "declared": {}, "tokens": TOKENS}
    load = worker.open(session.model("tiny:qwen2"), Port).load
    [lines] = template(
        SimpleNamespace(call=worker.call, load=load, input=case, raised=False, literal=literal)
    )
    (script := tmp_path / "repro.py").write_text(assemble(lines))
    status, output = worker.call(run_file, path=str(script))[:2]
    assert status == 0, output


def test_neutral_settings_are_varied():
    config = {"key_multiplier": 1.0, "mlp_bias": False, "use_cache": True, "num_attention_heads": 4}
    assert list(variations(config).values()) == [{"key_multiplier": 1.5}, {"mlp_bias": True}]


def test_the_vocabulary_is_varied_away_from_the_hidden_size():
    config = shrink_to_first_layers({"vocab_size": 32000, "hidden_size": 512})
    [change] = variations(config).values()
    assert change["vocab_size"] != config["hidden_size"]


def test_a_twin_for_ports_keeps_the_pattern_of_layers():
    config = {"num_hidden_layers": 48, "full_attention_interval": 4, "layer_types": ["a", "a", "a", "b"] * 12}
    assert shrink(config)["layer_types"] == ["a", "b", "a", "b"]
    assert shrink_to_first_layers(config) == config | {"num_hidden_layers": 6, "layer_types": list("aaabaa")}


def test_a_twin_for_ports_has_distinct_widths():
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "kv_lora_rank", "q_lora_rank")
    assert len(set(shrink_to_first_layers(dict.fromkeys(widths, 512)).values())) == len(widths)


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    process = support.command("check", "tiny:llama", f"--llama-cpp-source={tmp_path}", cwd=tmp_path)
    assert process.returncode == 2
    assert "it has no convert_hf_to_gguf.py" in process.stderr


@pytest.mark.nightly
@pytest.mark.skipif(not support.LLAMA_CPP_CHECKOUT, reason=support.NO_CHECKOUT)
def test_llama_cpp_is_judged_through_its_converter():
    with support.session(checkouts=support.LLAMA_CPP_CHECKOUT, no_known=True) as session:
        assert support.judge(session, "tiny:qwen2", "llama.cpp", "agreement.logits").status == "pass"
        [finding] = support.judge(session, "tiny:mistral", "llama.cpp", "agreement.logits").findings
    assert finding.actual["cause"] == "needs sliding_window"
    assert finding.reproduced


@pytest.mark.nightly
@pytest.mark.skipif(not support.LLAMA_CPP_CHECKOUT, reason=support.NO_CHECKOUT)
@pytest.mark.parametrize("model", ["tiny:qwen3", "tiny:cohere2", "tiny:lfm2", "tiny:bloom"])
def test_llama_cpp_caches_are_judged_on_a_converted_model(model):
    with support.session(checkouts=support.LLAMA_CPP_CHECKOUT) as session:
        for property in ("cache.prefix", "cache.reuse", "pad.batch"):
            assert support.judge(session, model, "llama.cpp", property).status == "pass"


@pytest.mark.nightly
@pytest.mark.skipif(not support.LLAMA_CPP_CHECKOUT, reason=support.NO_CHECKOUT)
def test_a_converter_error_without_a_message_is_still_the_declared_gap():
    with support.session(checkouts=support.LLAMA_CPP_CHECKOUT) as session:
        assert support.judge(session, "tiny:gemma4_text", "llama.cpp", "cache.prefix").status == "unsupported"


@pytest.mark.nightly
@pytest.mark.skipif(not support.LLAMA_CPP_CHECKOUT, reason=support.NO_CHECKOUT)
def test_a_converted_model_can_be_rebuilt_to_recognize_a_tie_between_experts():
    with support.session(checkouts=support.LLAMA_CPP_CHECKOUT) as session:
        twin = session.runtime("llama.cpp").open(session.model("tiny:qwen3_moe"), Twin)
        for variant in (twin.variant(seed=1), twin.variant(select_all=True)):
            logits = [each.operation(Twin.uncached)([8, 45]) for each in (twin, variant)]
            assert logit_error(*logits) > 0.01
