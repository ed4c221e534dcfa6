"""Each generation property fails on a flawed toy runtime, and passes on the healthy one."""

from itertools import chain

import numpy as np
import pytest
import support
from fakes import toy_generation

from llm_conformance.harness.ledger.signatures.generation import InBatch, WholePromptCached, WithOptions
from llm_conformance.harness.options import Effort, Options
from llm_conformance.suites.model import answers, requests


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
def test_healthy_runtime_passes(judge, property, model):
    result = judge(property, model=model, effort=Effort.DEFAULT)
    assert (result.status, result.findings) == ("pass", []), result.reason


@pytest.mark.parametrize(
    ("flaw", "count", "options"),
    [
        ("never trims", 2, {}),
        ("dies on a full hit", 2, {}),
        ("chunks restart", 2, {"chunk": 2}),
        ("penalty forgets the cache", 2, {"penalty": 1}),
        ("drafts go unchecked", 1, {"draft": 3}),
    ],
)
def test_reuse_fault_shrinks_to_the_requests_and_options_that_it_needs(judge, flaw, count, options):
    result = judge("cache.reuse", flaw)
    assert result.status == "fail"
    for finding in result.findings:
        session = finding.input
        assert len(session["requests"]) == count
        assert session["options"] | session["sampling"] == options
        assert max(requests.prompt_lengths(session)) <= 3


def test_a_cache_that_is_never_hit_is_no_pass(judge):
    result = judge("cache.reuse", "never reuses")
    assert result.status == "fail"
    assert "reuses nothing" in result.findings[0].summary


@pytest.mark.parametrize(
    ("property", "flaw", "model", "claim"),
    [
        ("cache.reuse", "always raises", "tiny:phi3", "one prompt"),
        ("cache.reuse", "reads backwards", "tiny:phi3", "one prompt"),
        ("cache.reuse", "drafts raise", "tiny:phi3", "reuse"),
        ("cache.reuse", "ignores penalties", "tiny:phi3", "option applies"),
        ("pad.batch", "reads backwards", "tiny:phi3", "one prompt"),
        ("pad.no_collision", "reads backwards", "llama32", "ordinary prompt"),
        ("weights.input_only_ids", "ignores penalties", "llama32_vision", "penalty applies"),
    ],
)
def test_generation_that_agrees_with_itself_can_still_be_broken(judge, property, flaw, model, claim):
    result = judge(property, flaw, model)
    assert (result.status, result.findings[0].claim) == ("fail", claim)


def test_an_oracle_that_raises_is_a_finding_of_its_own(judge):
    [finding] = judge("pad.batch", "alone raises on one token").findings
    assert (finding.ways, finding.kind) == (["batch(alone=True)"], "raises IndexError")
    assert [len(row) for row in finding.input["prompts"]] == [1]


def test_a_refused_option_is_no_fault(judge):
    result = judge("cache.reuse", "refuses drafts")
    assert result.status == "pass"
    assert "refuses draft" in result.reason


def test_padding_that_is_seen(judge):
    findings = judge("pad.batch", "sees padding").findings
    assert [len(row) for row in findings[0].input["prompts"]] == [1, 2]


def test_padding_that_is_seen_only_in_a_batch_of_one(judge):
    [finding] = judge("pad.batch", "no mask for one row").findings
    assert (len(finding.input["prompts"]), finding.input["options"]) == (1, {"extra_padding": 2})


def test_padding_is_not_blamed_for_a_prompt_that_is_wrong_alone(judge):
    result = judge("pad.batch", "wrong on one token")
    assert result.status == "fail"
    assert "already differs" in result.findings[0].summary


def test_logits_without_rope_scaling(judge):
    assert judge("agreement.logits", "no rope scaling", "llama32").status == "fail"


def test_logits_part_at_the_edge_of_the_window(judge):
    findings = judge("agreement.logits", "window one too wide", "tiny:gemma2").findings
    assert len(findings[0].input) == 9


def test_pad_fallback_that_is_text(judge):
    [finding] = judge("pad.no_collision", "pads with id 2", "llama32").findings
    assert finding.input[0] == 2
    assert "'#'" in finding.summary


def test_pad_fallback_that_is_a_special_token_is_no_collision(judge):
    support.shared("models/microsoft")
    assert judge("pad.no_collision", "pads with id 2", "phi3").status == "pass"


@pytest.mark.parametrize("flaw", ["wraps", "overruns"])
def test_penalty_on_an_id_with_no_head_row(judge, flaw):
    [finding] = judge("weights.input_only_ids", flaw, "llama32_vision").findings
    assert 128256 in finding.input["prompt"]


def test_no_input_only_ids_is_no_pass(judge):
    assert judge("weights.input_only_ids", "wraps", "llama32").status == "unsupported"


@pytest.mark.parametrize(("runner_up", "tie"), [(2.9999, True), (2.5, False)])
def test_runs_may_part_at_a_tie(runner_up, tie):
    row = np.array([3, runner_up, 0, -1])
    cold = [{"tokens": [0, 0], "logits": [row, row]}]
    warm = [{"tokens": [1, 3], "logits": [row, -row]}]
    assert answers.is_tie(warm, cold, 1e-3) == tie


@pytest.mark.parametrize("logits", [[np.nan, 1, 0], [3, 1, 0.1]])
def test_right_tokens_do_not_excuse_wrong_logits(logits):
    cold, warm = ([{"tokens": [0], "logits": [row]}] for row in ([3, 1, 0], logits))
    assert not answers.same_answers(warm, cold, 1e-3)
    assert not answers.is_tie(warm, cold, 1e-3)


def test_sessions_and_their_shrinks_never_hold_an_empty_prompt():
    options = Options(effort=Effort.NIGHTLY)
    for source in requests.sessions({"options": {}, "sampling": {}}, options.effort):
        for session in chain.from_iterable(source.batches(options)):
            assert all(all(requests.prompt_lengths(each)) for each in [session, *source.smaller(session)])


def test_a_warm_fault_does_not_explain_a_wrong_first_answer():
    signature = WithOptions(["draft"], warm=True)
    session = requests.continuation(options={"draft": 3, "chunk": 2})
    assert signature.matches(session, {}, {"answer": 1})
    assert not signature.matches(session, {}, {"answer": 0})
    assert not signature.matches(session, {}, "KeyError: 1")
    assert signature.without(session)["options"] == {"chunk": 2}


def test_a_fault_of_two_options_needs_both():
    signature = WithOptions(["penalty"], all_of=["seed"])
    assert signature.matches(requests.continuation(sampling={"penalty": 1, "seed": 0}), {}, {"answer": 1})
    assert not signature.matches(requests.continuation(sampling={"penalty": 1}), {}, {"answer": 1})


def test_the_search_goes_on_past_a_full_hit():
    session = {"requests": [{"add": [5]}, {"after": 0, "add": []}], "generate": 1}
    assert requests.prompt_lengths(WholePromptCached("empty").without(session)) == [1, 3]


def test_only_a_prompt_that_is_wholly_cached_is_that_fault():
    def matches(second):
        cold = [{"prompt": [5], "tokens": [6]}, {"prompt": second, "tokens": [7]}]
        return WholePromptCached("empty").matches(requests.continuation(), cold, "ValueError: empty prompt")

    assert (matches([5, 6]), matches([5, 6, 9]), matches([5])) == (True, False, False)


def test_a_fault_of_padding_does_not_explain_a_row_that_has_none():
    batch, signature = {"prompts": [[8], [45, 82]], "options": {}}, InBatch("padded", spares_longest=True)
    assert signature.matches(batch, {}, {"answer": 0})
    assert not signature.matches(batch, {}, {"answer": 0, "wrong": [0, 1]})
