"""The cache properties on the real runtimes: faults that must be found, and behaviour that is no fault."""

import json

import numpy as np
import pytest
import support

from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.twins.checkpoint import numpy_twin
from llm_conformance.fixtures.twins.reference import Reference
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.suites.model.controls import PROBE, cache_classes
from llm_conformance.suites.model.histories import LONGEST, extends, history_of, plan_of, split
from llm_conformance.suites.model.measure import error
from llm_conformance.suites.model.ties import TIE, excuse_tie

PREFIX, HISTORY = "cache.prefix", "cache.history"


@pytest.fixture(scope="module")
def session():
    with support.session(no_known=True) as session:
        yield session


def twin_of(session, model, runtime):
    assert support.judge(session, model, runtime, PREFIX).status == "pass"
    return session.runtime(runtime).open(session.model(model), "twin")


def folder_with(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize("model", ["llama32", "tiny:phi3"])
@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "torchtune"])
def test_the_twin_passes_and_is_the_model_that_we_wrote(session, runtime, model):
    uncached = twin_of(session, model, runtime).operation(Twin.uncached)
    reference = Reference(numpy_twin(session.model(model)).path).logits(PROBE)
    assert error(uncached(PROBE), reference) < 1e-4


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_every_cache_class_of_llama_is_right(session, runtime):
    model = session.model("llama32")
    classes = cache_classes(twin_of(session, "llama32", runtime), model)
    assert any(cache.quantized for cache in classes)
    assert all(cache.holds(split(3, 1, 1, 6)) for cache in classes)
    assert support.judge(session, "llama32", runtime, HISTORY).status == "pass"


def test_torchtune_has_no_histories(session):
    result = support.judge(session, "llama32", "torchtune", HISTORY)
    assert (result.status, result.cases) == ("unsupported", 0)


@pytest.mark.parametrize(
    ("runtime", "model", "sizes"),
    [
        ("transformers", "tiny:jamba", [1, 2]),
        ("mlx-lm", "tiny:plamo3", [8, 1]),
    ],
)
def test_a_real_fault_is_found_and_shrunk(session, runtime, model, sizes):
    [finding] = support.judge(session, model, runtime, PREFIX).findings
    assert [size for _, size in plan_of(finding.input)] == sizes


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_a_refused_trim_is_no_fault(session, runtime):
    history = twin_of(session, "tiny:gemma3_text", runtime).operation(Twin.history).using(cache="default")
    past_the_window = history_of([*extends(12), ("trim", 2), *extends(1)])
    assert len(history(past_the_window)) == 1
    assert support.judge(session, "tiny:gemma3_text", runtime, HISTORY).status == "pass"


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        *[(name, "not causal") for name in ("xlnet", "xlm", "cpmant", "prophetnet")],
        ("openai-gpt", "no cache"),
        ("no_such_type", "no causal language model of this type"),
    ],
)
def test_a_model_with_nothing_to_judge_is_unsupported(session, architecture, reason):
    result = support.judge(session, f"tiny:{architecture}", "transformers", PREFIX)
    assert (result.status, result.findings) == ("unsupported", [])
    assert reason in result.reason


@pytest.mark.parametrize(
    ("architecture", "property", "reason"),
    [
        ("openai-gpt", "generate.steps", "ignores the option"),
        ("recurrent_gemma", "cache.reuse", "returns no cache"),
    ],
)
def test_a_failed_control_is_no_finding_where_it_is_a_declared_gap(session, architecture, property, reason):
    result = support.judge(session, f"tiny:{architecture}", "transformers", property)
    assert result.status != "fail" and reason in f"{result.reason} {result.notes}"


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_sparse_attention_raises_no_alarm(session, runtime):
    assert support.judge(session, "tiny:deepseek_v32", runtime, PREFIX).status == "pass"


def test_a_tie_among_repeated_tokens_raises_no_alarm(session):
    twin = twin_of(session, "tiny:doge", "transformers")
    cache, chunks = cache_classes(twin, session.model("tiny:doge"))[0], split(255, 1)
    way, oracle = cache.operation(Twin.cached), cache.oracle()
    failure = Failure(Claim("split", way, oracle, cache.relation), chunks, oracle(chunks), way(chunks))
    assert not cache.holds(chunks)
    assert excuse_tie(cache, failure) == TIE


def test_ties_leave_most_generations_judged(session):
    assert support.judge(session, "tiny:doge", "transformers", "generate.steps").status == "pass"


def test_a_fault_behind_a_wrong_count_of_positions_would_be_seen(session):
    twin_of(session, "tiny:phi3", "transformers")  # skips if the runtime is missing
    twin = session.runtime("transformers").open(session.model("tiny:bamba"), "twin")
    classes = {each.name: each for each in cache_classes(twin, session.model("tiny:bamba"))}
    assert [classes[name].holds(split(3, 2)) for name in ("default", "positioned")] == [False, True]


def test_no_case_crosses_the_switch_of_longrope(session, tmp_path):
    """Keys cached before the switch keep their short factors, by design."""
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    config = {"model_type": "phi3", "rope_scaling": rope, "original_max_position_embeddings": 32}
    model = folder_with(tmp_path, config | {"max_position_embeddings": 4 * LONGEST})
    cache = cache_classes(twin_of(session, model, "transformers"), session.model(model))[0]
    assert cache.max_tokens == 32
    assert cache.holds(split(30, 1, 1))
    assert not cache.holds(split(30, 1, 3))


def test_no_case_overfills_a_cache_with_max_kv_size(session):
    """A full one forgets tokens, by design."""
    twin = twin_of(session, "tiny:qwen2", "mlx-lm")
    [limited] = [c for c in cache_classes(twin, session.model("tiny:qwen2")) if c.name == "max_kv_size"]
    assert limited.holds(split(limited.max_tokens - 2, 1, 1))
    assert not limited.holds(split(limited.max_tokens, 1, 1))


@pytest.mark.parametrize(
    ("architecture", "ignored"),
    [("qwen2", []), ("llama", ["max_kv_size"]), ("longcat_flash", ["kv_bits", "max_kv_size"])],
)
def test_an_option_that_mlx_lm_ignores_is_a_finding(session, architecture, ignored):
    findings = support.judge(session, f"tiny:{architecture}", "mlx-lm", "generate.steps").findings
    options = [next(iter(each.input["options"])) for each in findings if each.claim == "option applies"]
    assert sorted(options) == ignored


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "torchtune"])
def test_a_70b_model_is_judged_from_its_config_alone(session, tmp_path, runtime):
    sizes = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "vocab_size": 152064}
    config = {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": 8, **sizes}
    model = folder_with(tmp_path, config | {"auto_map": {"AutoConfig": "absent.Config"}})
    result = support.judge(session, model, runtime, PREFIX)
    assert result.status == "pass"
    assert any("tiny twin" in note for note in result.notes)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.nightly
def test_real_weights_stand_in_for_nothing():
    with support.session(real_weights=True) as session:
        result = support.judge(session, "smollm2", "transformers", PREFIX)
        assert result.status == "pass"
        assert not any("twin" in note for note in result.notes)
        assert "safetensors" in support.judge(session, "llama32", "transformers", PREFIX).reason


def test_the_measure():
    reference = np.array([[1.0, -1.0, -np.inf]])
    assert error(reference + 0.5, reference) == 0.5
    assert error(reference * np.nan, reference) == error(reference, reference * np.nan) == np.inf
