"""Each generation property fails on a buggy toy runtime, and passes on a correct one."""

from itertools import chain

import numpy as np
import pytest
import support
from fakes import toy_generation

from llm_conformance.harness.ledger.signatures.generation import (
    NeedsBatchedInput,
    NeedsGenerationOptions,
    WholePromptCached,
)
from llm_conformance.harness.options import Effort, Options
from llm_conformance.suites.model import outputs, requests


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)

    def judge(property, flaw="", model="tiny:phi3", effort=Effort.QUICK):
        monkeypatch.setattr(toy_generation, "FLAW", flaw)
        with support.session("toy_generation", effort=effort) as session:
            return support.judge(session, model, "toy-generation", property)

    return judge


@pytest.mark.parametrize(
    ("property", "model"),
    [
        ("cache.reuse", "tiny:phi3"),
        ("pad.batch", "tiny:phi3"),
        ("agreement.logits", "tiny:gemma2"),
        ("pad.no_collision", "llama32"),
        ("weights.input_only_ids", "llama32_vision"),
    ],
)
def test_a_correct_runtime_passes(judge, property, model):
    result = judge(property, model=model, effort=Effort.DEFAULT)
    assert (result.status, result.findings) == ("pass", []), result.reason


@pytest.mark.parametrize(
    ("flaw", "count", "options"),
    [
        ("never trims", 2, {}),
        ("raises on a fully cached prompt", 2, {}),
        ("chunked prefill repeats the prefix", 2, {"chunk": 2}),
        ("penalty skips cached tokens", 2, {"penalty": 1}),
        ("drafts are not verified", 1, {"draft": 3}),
    ],
)
def test_a_reuse_bug_shrinks_to_the_requests_and_options_that_trigger_it(judge, flaw, count, options):
    result = judge("cache.reuse", flaw)
    assert result.status == "fail"
    for finding in result.findings:
        session = finding.input
        assert len(session["requests"]) == count
        assert session["options"] | session["sampling"] == options
        assert max(requests.prompt_lengths(session)) <= 3
        assert "a run with an empty cache" in finding.summary


def test_a_cache_that_is_never_hit_fails(judge):
    result = judge("cache.reuse", "never reuses")
    assert result.status == "fail"
    assert "reuses no cached tokens" in result.findings[0].summary


@pytest.mark.parametrize(
    ("property", "flaw", "model", "claim"),
    [
        ("cache.reuse", "always raises", "tiny:phi3", "one prompt"),
        ("cache.reuse", "reverses the prompt", "tiny:phi3", "one prompt"),
        ("cache.reuse", "drafts raise", "tiny:phi3", "reuse"),
        ("cache.reuse", "ignores penalties", "tiny:phi3", "option applies"),
        ("pad.batch", "reverses the prompt", "tiny:phi3", "one prompt"),
        ("pad.no_collision", "reverses the prompt", "llama32", "ordinary prompt"),
        ("weights.input_only_ids", "ignores penalties", "llama32_vision", "penalty applies"),
    ],
)
def test_generation_that_agrees_with_itself_can_still_be_broken(judge, property, flaw, model, claim):
    result = judge(property, flaw, model)
    assert (result.status, result.findings[0].claim) == ("fail", claim)


def test_an_exception_in_the_reference_run_is_its_own_finding(judge):
    [finding] = judge("pad.batch", "alone raises on one token").findings
    assert (finding.ways, finding.kind) == (["batch(alone=True)"], "raises IndexError")
    assert [len(row) for row in finding.input["prompts"]] == [1]


def test_a_documented_refusal_of_an_option_passes(judge):
    result = judge("cache.reuse", "refuses drafts")
    assert result.status == "pass"
    assert "refuses the option draft" in result.reason


def test_attending_to_padding_is_found(judge):
    findings = judge("pad.batch", "attends to padding").findings
    assert [len(row) for row in findings[0].input["prompts"]] == [1, 2]
    assert "different logits than the same prompt run alone (logit error " in findings[0].summary


def test_attending_to_padding_only_in_a_batch_of_one_is_found(judge):
    [finding] = judge("pad.batch", "no mask for one row").findings
    assert (len(finding.input["prompts"]), finding.input["options"]) == (1, {"extra_padding": 2})


def test_padding_is_not_blamed_for_a_prompt_that_is_wrong_alone(judge):
    result = judge("pad.batch", "wrong on one token")
    assert result.status == "fail"
    assert "already differs" in result.findings[0].summary


def test_ignored_rope_scaling_is_found(judge):
    assert judge("agreement.logits", "no rope scaling", "llama32").status == "fail"


def test_a_window_that_is_too_wide_is_found_at_its_edge(judge):
    findings = judge("agreement.logits", "window one too wide", "tiny:gemma2").findings
    assert len(findings[0].input) == 9
    assert f"(logit error {findings[0].actual['e']:g})" in findings[0].summary


def test_a_fallback_pad_id_that_is_ordinary_text_fails(judge):
    [finding] = judge("pad.no_collision", "pads with id 2", "llama32").findings
    assert finding.input[0] == 2
    assert "'#'" in finding.summary


def test_a_fallback_pad_id_that_is_a_special_token_passes(judge):
    support.require_phi3()
    assert judge("pad.no_collision", "pads with id 2", "phi3").status == "pass"


@pytest.mark.parametrize("flaw", ["wraps", "overruns"])
def test_a_penalty_that_mishandles_an_input_only_id_is_found(judge, flaw):
    [finding] = judge("weights.input_only_ids", flaw, "llama32_vision").findings
    assert 128256 in finding.input["prompt"]


def test_a_model_without_input_only_ids_is_unsupported(judge):
    assert judge("weights.input_only_ids", "wraps", "llama32").status == "unsupported"


@pytest.mark.parametrize(("runner_up", "tie"), [(2.9999, True), (2.5, False)])
def test_runs_may_diverge_at_a_tie(runner_up, tie):
    row = np.array([3, runner_up, 0, -1])
    cold = [{"tokens": [0, 0], "logits": [row, row]}]
    warm = [{"tokens": [1, 3], "logits": [row, -row]}]
    assert outputs.diverges_only_at_ties(warm, cold, 1e-3) == tie


@pytest.mark.parametrize("logits", [[np.nan, 1, 0], [3, 1, 0.1]])
def test_wrong_logits_fail_even_if_the_tokens_match(logits):
    cold, warm = ([{"tokens": [0], "logits": [row]}] for row in ([3, 1, 0], logits))
    assert not outputs.outputs_match(warm, cold, 1e-3)
    assert not outputs.diverges_only_at_ties(warm, cold, 1e-3)


def test_generated_and_shrunk_sessions_never_have_an_empty_prompt():
    options = Options(effort=Effort.NIGHTLY)
    for source in requests.session_sources({"options": {}, "sampling": {}}, options.effort):
        for session in chain.from_iterable(source.input_batches(options)):
            for case in [session, *source.smaller_cases(session)]:
                assert all(requests.prompt_lengths(case))


def test_a_signature_that_needs_a_cache_hit_does_not_match_the_first_request():
    signature = NeedsGenerationOptions(["draft"], warm=True)
    session = requests.continuation_session(options={"draft": 3, "chunk": 2})
    assert signature.matches(session, {}, {"answer": 1})
    assert not signature.matches(session, {}, {"answer": 0})
    assert not signature.matches(session, {}, "KeyError: 1")
    assert signature.without_trigger(session)["options"] == {"chunk": 2}


def test_a_signature_with_all_of_needs_both_options():
    signature = NeedsGenerationOptions(["penalty"], all_of=["seed"])
    assert signature.matches(
        requests.continuation_session(sampling={"penalty": 1, "seed": 0}), {}, {"answer": 1}
    )
    assert not signature.matches(requests.continuation_session(sampling={"penalty": 1}), {}, {"answer": 1})


def test_whole_prompt_cached_removes_its_trigger_by_adding_a_token():
    session = {"requests": [{"add": [5]}, {"after": 0, "add": []}], "generate": 1}
    assert requests.prompt_lengths(WholePromptCached("empty").without_trigger(session)) == [1, 3]


def test_whole_prompt_cached_matches_only_a_fully_cached_prompt():
    def matches(second):
        cold = [{"prompt": [5], "tokens": [6]}, {"prompt": second, "tokens": [7]}]
        return WholePromptCached("empty").matches(
            requests.continuation_session(), cold, "ValueError: empty prompt"
        )

    assert (matches([5, 6]), matches([5, 6, 9]), matches([5])) == (True, False, False)


def test_a_padding_signature_does_not_match_a_wrong_unpadded_row():
    batch, signature = (
        {"prompts": [[8], [45, 82]], "options": {}},
        NeedsBatchedInput("padded", spares_longest=True),
    )
    assert signature.matches(batch, {}, {"answer": 0})
    assert not signature.matches(batch, {}, {"answer": 0, "wrong": [0, 1]})


@pytest.mark.parametrize(("barred", "matches"), [([2], True), ([], False)])
def test_greedy_decoding_may_pass_over_a_barred_token_only(barred, matches):
    logits = [[0.0, 1.0, 2.0]]
    actual = [{"tokens": [1], "logits": logits, "barred": barred}]
    expected = {"prompt": [8, 9], "tokens": [2], "logits": logits}
    assert outputs.matches_uncached_greedy(actual, expected, tolerance=0.001) == matches
