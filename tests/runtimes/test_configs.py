"""Tests agreement.config on real runtimes, and that a twin uses the same RoPE keys as its model."""

import json

import pytest
from folders.quirks import ROPE_PARAMETERS_ONLY
from support import judge, session

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config


@pytest.fixture(scope="module")
def shared_session():
    with session(no_known=True) as running, pytest.MonkeyPatch.context() as patch:
        patch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
        yield running


@pytest.fixture
def model(model):
    model.set("config.json", rms_norm_eps=1e-5, max_position_embeddings=4096)
    return model


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "exllamav2"])
def test_every_runtime_reads_the_legacy_rope_keys(shared_session, model, runtime):
    result = judge(shared_session, model.path, runtime, "agreement.config")
    assert result.status == "pass", (result.reason, result.findings)


@pytest.mark.parametrize("runtime", ["mlx-lm", "exllamav2"])
def test_an_ignored_rope_theta_is_found(shared_session, model, runtime):
    model.set("config.json", **ROPE_PARAMETERS_ONLY)
    [finding] = judge(shared_session, model.path, runtime, "agreement.config").findings
    assert (finding.input, finding.expected, finding.actual) == ("rope_theta", 500000, 10000)


@pytest.mark.parametrize(("runtime", "status"), [("transformers", "pass"), ("mlx-lm", "error")])
def test_the_logits_check_is_blocked_by_misread_rope_settings(shared_session, model, runtime, status):
    model.set("config.json", **ROPE_PARAMETERS_ONLY)
    result = judge(shared_session, model.path, runtime, "agreement.logits")
    assert (result.status, "see agreement.config" in result.reason) == (status, status == "error")


def test_the_twin_uses_the_same_rope_keys_as_the_model(model):
    model.set("config.json", **ROPE_PARAMETERS_ONLY)
    folder = numpy_twin(resolve_model_argument(str(model.path))).path
    written = json.loads((folder / "config.json").read_text())
    assert ("rope_theta" in written, written["rope_parameters"]) == (
        False,
        ROPE_PARAMETERS_ONLY["rope_parameters"],
    )
    assert read_twin_config(folder)["rope_theta"] == 500000
    assert (
        "rope_parameters"
        not in (numpy_twin(Model("tiny", architecture="llama")).path / "config.json").read_text()
    )


def test_a_config_that_does_not_load_is_a_finding(shared_session, model):
    model.set("config.json", model_type="qwen3", rms_norm_eps=...)
    [finding] = judge(shared_session, model.path, "mlx-lm", "agreement.config").findings
    assert (finding.status, finding.claim) == ("fail", "loading")
    assert "rms_norm_eps" in finding.actual


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "exllamav2"])
def test_an_architecture_that_the_runtime_lacks_is_unsupported(shared_session, model, runtime):
    model.set("config.json", model_type="unheard_of", architectures=["UnheardOfForCausalLM"])
    result = judge(shared_session, model.path, runtime, "agreement.config")
    assert (result.status, result.outcomes.left_out) == ("unsupported", ["architecture"])


@pytest.mark.parametrize(
    ("file", "values", "expected_text"),
    [
        ("config.json", ROPE_PARAMETERS_ONLY, 'Add this next to rope_parameters: "rope_theta": 500000.0'),
        (
            "config.json",
            {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
            '"rope_scaling": {"rope_type": "linear", "factor": 2.0}',
        ),
        ("tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"}, "PreTrainedTokenizerFast"),
        ("tokenizer_config.json", {"extra_special_tokens": ["<|turn|>"]}, "additional_special_tokens"),
    ],
)
def test_config_keys_that_older_releases_ignore_are_warnings(
    shared_session, model, file, values, expected_text
):
    model.set(file, **values)
    [finding] = judge(shared_session, model.path, "files", "agreement.config").findings
    assert finding.status == "warn"
    assert expected_text in finding.summary
