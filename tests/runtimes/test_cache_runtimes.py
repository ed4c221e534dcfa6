"""Runs the cache properties on real runtimes: real faults must be found, and valid behaviour must pass."""

import json

import numpy as np
import pytest
import support

from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.twins.checkpoint import numpy_twin
from llm_conformance.fixtures.twins.reference import ReferenceModel
from llm_conformance.harness.claim import Claim, Failure
from llm_conformance.suites.model.controls import PROBE_PROMPT, cache_classes
from llm_conformance.suites.model.histories import (
    MAX_CASE_TOKENS,
    extend_steps,
    history_from_plan,
    plan_from_history,
    token_chunks,
)
from llm_conformance.suites.model.measure import logit_error
from llm_conformance.suites.model.ties import TOP_K_TIE, excuse_top_k_tie

PREFIX, HISTORY = "cache.prefix", "cache.history"


@pytest.fixture(scope="module")
def session():
    with support.session(no_known=True) as session:
        yield session


def open_passing_twin(session, model, runtime):
    assert support.judge(session, model, runtime, PREFIX).status == "pass"
    return session.runtime(runtime).open(session.model(model), "twin")


def write_config_folder(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.mark.parametrize("model", ["llama32", "tiny:phi3"])
@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "torchtune"])
def test_the_twin_passes_and_matches_the_reference_model(session, runtime, model):
    uncached = open_passing_twin(session, model, runtime).operation(Twin.uncached)
    reference = ReferenceModel(numpy_twin(session.model(model)).path).logits(PROBE_PROMPT)
    assert logit_error(uncached(PROBE_PROMPT), reference) < 1e-4


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_every_cache_class_is_correct_for_llama(session, runtime):
    model = session.model("llama32")
    classes = cache_classes(open_passing_twin(session, "llama32", runtime), model)
    assert any(cache.quantized for cache in classes)
    assert all(cache.is_correct_on(token_chunks(3, 1, 1, 6)) for cache in classes)
    assert support.judge(session, "llama32", runtime, HISTORY).status == "pass"


def test_cache_history_is_unsupported_on_torchtune(session):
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
    assert [size for _, size in plan_from_history(finding.input)] == sizes


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_a_refusal_to_trim_a_full_window_passes(session, runtime):
    history = (
        open_passing_twin(session, "tiny:gemma3_text", runtime).operation(Twin.history).using(cache="default")
    )
    past_the_window = history_from_plan([*extend_steps(12), ("trim", 2), *extend_steps(1)])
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
def test_a_failed_sanity_check_is_not_a_finding_if_the_gap_is_declared(
    session, architecture, property, reason
):
    result = support.judge(session, f"tiny:{architecture}", "transformers", property)
    assert result.status != "fail" and reason in f"{result.reason} {result.notes}"


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm"])
def test_sparse_attention_passes(session, runtime):
    assert support.judge(session, "tiny:deepseek_v32", runtime, PREFIX).status == "pass"


def test_a_top_k_tie_between_repeated_tokens_is_not_a_finding(session):
    twin = open_passing_twin(session, "tiny:doge", "transformers")
    cache, chunks = cache_classes(twin, session.model("tiny:doge"))[0], token_chunks(255, 1)
    cached, oracle = cache.operation(Twin.cached), cache.oracle()
    failure = Failure(Claim("split", cached, oracle, cache.relation), chunks, oracle(chunks), cached(chunks))
    assert not cache.is_correct_on(chunks)
    assert excuse_top_k_tie(cache, failure) == TOP_K_TIE


def test_generation_is_still_judged_on_a_model_with_top_k_ties(session):
    assert support.judge(session, "tiny:doge", "transformers", "generate.steps").status == "pass"


def test_explicit_position_ids_avoid_bambas_position_bug(session):
    open_passing_twin(session, "tiny:phi3", "transformers")  # skips if the runtime is missing
    twin = session.runtime("transformers").open(session.model("tiny:bamba"), "twin")
    classes = {cache.name: cache for cache in cache_classes(twin, session.model("tiny:bamba"))}
    assert [classes[name].is_correct_on(token_chunks(3, 2)) for name in ("default", "positioned")] == [
        False,
        True,
    ]


def test_no_case_is_long_enough_to_switch_longrope_factors(session, tmp_path):
    """Keys cached before LongRoPE switches to its long factors keep the short ones, by design."""
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    config = {"model_type": "phi3", "rope_scaling": rope, "original_max_position_embeddings": 32}
    model = write_config_folder(tmp_path, config | {"max_position_embeddings": 4 * MAX_CASE_TOKENS})
    cache = cache_classes(open_passing_twin(session, model, "transformers"), session.model(model))[0]
    assert cache.max_tokens == 32
    assert cache.is_correct_on(token_chunks(30, 1, 1))
    assert not cache.is_correct_on(token_chunks(30, 1, 3))


def test_no_case_overfills_a_cache_with_max_kv_size(session):
    """Such a cache drops old tokens once it is full, by design."""
    twin = open_passing_twin(session, "tiny:qwen2", "mlx-lm")
    [limited] = [c for c in cache_classes(twin, session.model("tiny:qwen2")) if c.name == "max_kv_size"]
    assert limited.is_correct_on(token_chunks(limited.max_tokens - 2, 1, 1))
    assert not limited.is_correct_on(token_chunks(limited.max_tokens, 1, 1))


@pytest.mark.parametrize(
    ("architecture", "ignored"),
    [
        ("qwen2", []),
        ("llama", ["max_kv_size"]),
        pytest.param("longcat_flash", ["kv_bits", "max_kv_size"], marks=pytest.mark.nightly),
    ],
)
@pytest.mark.nightly
def test_an_option_that_mlx_lm_ignores_is_a_finding(session, architecture, ignored):
    findings = support.judge(session, f"tiny:{architecture}", "mlx-lm", "generate.steps").findings
    options = [next(iter(found.input["options"])) for found in findings if found.claim == "option applies"]
    assert sorted(options) == ignored


@pytest.mark.parametrize("runtime", ["transformers", "mlx-lm", "torchtune"])
def test_a_70b_model_is_judged_from_its_config_alone(session, tmp_path, runtime):
    sizes = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "vocab_size": 152064}
    config = {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": 8, **sizes}
    model = write_config_folder(tmp_path, config | {"auto_map": {"AutoConfig": "absent.Config"}})
    result = support.judge(session, model, runtime, PREFIX)
    assert result.status == "pass"
    assert any("tiny twin" in note for note in result.notes)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.nightly
def test_real_weights_are_used_instead_of_a_twin():
    with support.session(real_weights=True) as session:
        result = support.judge(session, "smollm2", "transformers", PREFIX)
        assert result.status == "pass"
        assert not any("twin" in note for note in result.notes)
        assert "safetensors" in support.judge(session, "llama32", "transformers", PREFIX).reason


def test_logit_error_ignores_masked_tokens_and_is_infinite_on_nan():
    reference = np.array([[1.0, -1.0, -np.inf]])
    assert logit_error(reference + 0.5, reference) == 0.5
    assert logit_error(reference * np.nan, reference) == logit_error(reference, reference * np.nan) == np.inf
