"""Each runtime is asked what it read from a config, and twins keep the config's spelling."""

import json

import pytest
from folders.quirks import NEW_SPELLING
from support import judge, session

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.twins.checkpoint import numpy_twin, read_twin_config


@pytest.fixture(scope="module")
def search():
    with session(no_known=True) as running, pytest.MonkeyPatch.context() as patch:
        patch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
        yield running


@pytest.fixture
def model(model):
    model.set("config.json", rms_norm_eps=1e-5, max_position_embeddings=4096)
    return model


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "exllamav2"])
def test_the_older_spelling_is_read_everywhere(search, model, runtime):
    result = judge(search, model.path, runtime, "agreement.config")
    assert result.status == "pass", (result.reason, result.findings)


@pytest.mark.parametrize("runtime", ["mlx-lm", "exllamav2"])
def test_a_theta_that_is_passed_over_is_found(search, model, runtime):
    model.set("config.json", **NEW_SPELLING)
    [finding] = judge(search, model.path, runtime, "agreement.config").findings
    assert (finding.input, finding.expected, finding.actual) == ("rope_theta", 500000, 10000)


@pytest.mark.parametrize(("runtime", "status"), [("transformers", "pass"), ("mlx-lm", "error")])
def test_logits_are_blocked_by_a_misread_rope_that_is_not_known(search, model, runtime, status):
    model.set("config.json", **NEW_SPELLING)
    result = judge(search, model.path, runtime, "agreement.logits")
    assert (result.status, "see agreement.config" in result.reason) == (status, status == "error")


def test_the_twin_is_spelled_as_the_model_is(model):
    model.set("config.json", **NEW_SPELLING)
    folder = numpy_twin(resolve(str(model.path))).path
    written = json.loads((folder / "config.json").read_text())
    assert ("rope_theta" in written, written["rope_parameters"]) == (False, NEW_SPELLING["rope_parameters"])
    assert read_twin_config(folder)["rope_theta"] == 500000
    assert (
        "rope_parameters"
        not in (numpy_twin(Model("tiny", architecture="llama")).path / "config.json").read_text()
    )


def test_a_config_that_does_not_load_is_a_finding(search, model):
    model.set("config.json", model_type="qwen3", rms_norm_eps=...)
    [finding] = judge(search, model.path, "mlx-lm", "agreement.config").findings
    assert (finding.status, finding.claim) == ("fail", "loading")
    assert "rms_norm_eps" in finding.actual


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "exllamav2"])
def test_an_architecture_that_the_runtime_lacks_is_no_fault(search, model, runtime):
    model.set("config.json", model_type="unheard_of", architectures=["UnheardOfForCausalLM"])
    result = judge(search, model.path, runtime, "agreement.config")
    assert (result.status, result.outcomes.left_out) == ("unsupported", ["architecture"])


@pytest.mark.parametrize(
    ("file", "values", "words"),
    [
        ("config.json", NEW_SPELLING, 'Add, beside rope_parameters: "rope_theta": 500000.0'),
        (
            "config.json",
            {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
            '"rope_scaling": {"rope_type": "linear", "factor": 2.0}',
        ),
        ("tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"}, "PreTrainedTokenizerFast"),
        ("tokenizer_config.json", {"extra_special_tokens": ["<|turn|>"]}, "additional_special_tokens"),
    ],
)
def test_files_warn_of_spellings_that_older_releases_miss(search, model, file, values, words):
    model.set(file, **values)
    [finding] = judge(search, model.path, "files", "agreement.config").findings
    assert finding.status == "warn"
    assert words in finding.summary
