"""Runs the generation properties on real runtimes, without the ledger. The tests are grouped by runtime."""

import pytest
import support

from llm_conformance.adapters.mlx_lm.stopping import forcing_processor_for_row


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch, support.session(no_known=True) as session:
        patch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)
        yield session


@pytest.fixture(scope="module", params=["llama.cpp", "transformers", "mlx-lm", "torchtune"])
def runtime(request, session):
    session.close_runtimes_except(request.param)
    return request.param


@pytest.mark.nightly
def test_the_twins_logits_match_the_reference_model(session, runtime):
    """Validates our own code: the GGUF, the conversion to torchtune's weights and the reference model."""
    for model in "llama32", "tiny:phi3":
        result = support.judge(session, model, runtime, "agreement.logits")
        assert result.status == "pass", result.reason


def test_a_runtime_that_ignores_longropes_short_factors_fails(session, runtime):
    support.require_phi3()
    result = support.judge(session, "phi3", runtime, "agreement.logits")
    assert result.status == ("fail" if runtime in ("mlx-lm", "torchtune") else "pass"), result.reason


def test_a_runtime_that_ignores_the_window_fails(session, runtime, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "phi3", "sliding_window": 2047}')
    result = support.judge(session, tmp_path, runtime, "agreement.logits")
    assert result.status == ("pass" if runtime == "transformers" else "fail"), result.reason
    assert all(len(finding.input) > 8 for finding in result.findings)


def test_padded_batches_pass(session, runtime):
    result = support.judge(session, "tiny:phi3", runtime, "pad.batch")
    assert result.status == "pass", result.reason


@pytest.mark.nightly
def test_the_real_prefix_reuse_faults_are_found(session, runtime):
    result = support.judge(session, "tiny:phi3", runtime, "cache.reuse")
    summaries = " ".join(finding.summary for finding in result.findings)
    status, expected_text = {
        "llama.cpp": ("pass", ""),
        "transformers": ("fail", "than a run with an empty cache"),
        "mlx-lm": ("fail", "generation thread died"),
        "torchtune": ("unsupported", ""),
    }[runtime]
    assert result.status == status, result.reason
    assert expected_text in summaries


@pytest.mark.parametrize("property", ["cache.prefix", "cache.history", "cache.reuse", "agreement.logits"])
def test_llama_cpp_recomputes_tokens_that_left_the_sliding_window(session, property):
    result = support.judge(session, "tiny:gemma2", "llama.cpp", property)
    assert result.status == "pass", result.reason


def test_forced_tokens_do_not_depend_on_what_a_logits_processor_is_given():
    """mlx-lm 0.31.3 passes only the last token of the prompt to a logits processor."""
    mx = pytest.importorskip("mlx.core")
    force = forcing_processor_for_row({"prompt": [81, 8, 119], "says": [45, 82], "limit": 3, "stops": []})
    seen = [119]
    for _ in range(3):
        seen.append(force(mx.array(seen), mx.zeros((1, 128))).argmax().item())
    assert seen == [119, 45, 82, 82]


@pytest.mark.nightly
def test_generation_stops_correctly_in_mlx_lm_0_31_3(session):
    assert support.judge(session, "tiny:llama", "mlx-lm==0.31.3", "generate.stop").status == "pass"
