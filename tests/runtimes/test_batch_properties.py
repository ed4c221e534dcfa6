"""cache.batch, cache.hit and generate.* fail on a buggy toy runtime, and pass on a correct one."""

from itertools import chain

import pytest
import support
from fakes import toy_generation

from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.ledger.signatures.caches import PrefillAfterSingleToken, UsesBatchCacheOperation
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.rules import claim_input_type
from llm_conformance.suites.model import batch_histories, stop_cases


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr("llm_conformance.harness.run.session.write_bundle", lambda *_: None)

    def judge(property, flaw="", effort=Effort.QUICK, **options):
        monkeypatch.setattr(toy_generation, "FLAW", flaw)
        with support.session("toy_generation", effort=effort, **options) as session:
            return support.judge(session, "tiny:llama", "toy-generation", property)

    return judge


@pytest.fixture(scope="module")
def judge_rows():
    with support.session("toy_cache", effort=Effort.DEFAULT) as session:
        yield lambda flaw: support.judge(session, f"tiny:{flaw}", "toy-cache", "cache.batch")


@pytest.mark.parametrize("property", ["generate.steps", "generate.stop", "cache.batch", "cache.hit"])
def test_a_correct_runtime_passes(judge, property):
    result = judge(property, effort=Effort.DEFAULT)
    assert (result.status, result.findings) == ("pass", []), result.reason


@pytest.mark.parametrize("architecture", ["window", "refuses_trim_past_window"])
def test_a_correct_batched_cache_passes(judge_rows, architecture):
    assert judge_rows(architecture).status == "pass"


@pytest.mark.parametrize(
    ("flaw", "steps"),
    [
        ("merge_shares_position", ["merge", "extend"]),
        ("select_is_ignored", ["merge", "select", "extend"]),
        ("reorder_is_ignored", ["merge", "reorder", "extend"]),
        ("repeat_tiles", ["merge", "repeat", "extend"]),
        ("extract_does_not_copy", ["merge", "extract", "extend"]),
    ],
)
def test_a_batched_cache_bug_shrinks_to_the_steps_that_trigger_it(judge_rows, flaw, steps):
    assert steps in [[step for step, _ in finding.input] for finding in judge_rows(flaw).findings]


@pytest.mark.parametrize(
    ("flaw", "claim", "options", "summary"),
    [
        ("ends a token early", "steps", {}, "for a request that should generate 2 tokens"),
        ("logprobs are logits", "steps", {}, "reports different log probabilities"),
        ("takes the second best", "steps", {}, "picks a less likely token"),
        ("rejected drafts stay", "steps", {"draft": 1}, "(logit error "),
        ("beams share a cache", "steps", {"num_beams": 2}, "gives different logits"),
        ("beams never branch", "beams", {"num_beams": 2}, "returns different beams"),
        ("never drafts", "option applies", {"draft": 1}, "silently ignores draft"),
    ],
)
def test_a_bug_in_a_generation_step_is_found_and_described(judge, flaw, claim, options, summary):
    finding = judge("generate.steps", flaw).findings[0]
    assert (finding.status, finding.claim, finding.input["options"]) == ("fail", claim, options)
    assert summary in finding.summary


@pytest.mark.parametrize(
    ("property", "flaw", "claim", "summary"),
    [
        ("generate.steps", "ignores the chunk size", "passes", "but should feed [8, 45, 82, 119]"),
        ("generate.steps", "looks up one token", "passes", "but should draft [82, 119, 44]"),
        ("generate.steps", "drafts badly", "passes", "its draft model should give 2 tokens"),
        ("generate.steps", "miscounts the prompt", "passes", "reports 0 as prompt_tokens"),
        ("generate.steps", "never samples", "samples", "does not sample"),
        ("generate.steps", "ignores the seed", "seeded", "with the same seed"),
        ("generate.stop", "ignores the length penalty", "beam endings", "with score"),
        ("cache.batch", "shares rank", "running batch", "with rank=2"),
        ("cache.batch", "shares stop_below", "running batch", "with stop_below=64"),
        ("cache.batch", "mask one too wide", "attention", "attend to"),
        ("cache.batch", "mask shows padding", "attention", "attend to [0, "),
        ("cache.hit", "evicts the newest", "store", "should return a cache of"),
    ],
)
def test_a_bug_that_leaves_greedy_logits_alone_is_found(judge, property, flaw, claim, summary):
    finding = judge(property, flaw).findings[0]
    assert (finding.status, finding.claim) == ("fail", claim)
    assert summary in finding.summary
    assert input_validation_error(finding.input, claim_input_type(property, claim, "toy"), None) is None


LEDGER = """
[[known]]
id = "toy"
runtime = "toy-generation"
versions = ""
property = "generate.steps"
claim = "steps"
input = { prompts = [[8]], generate = 3, options = { draft = 1 } }
signature = { name = "with_options", any_of = ["draft"] }
reason = "Rejected drafts stay in the cache."
"""


@pytest.mark.parametrize(("flaws", "new"), [("", []), (" + beams never branch", ["beams"])])
def test_beam_search_is_still_checked_when_another_fault_is_known(judge, tmp_path, flaws, new):
    (tmp_path / "known.toml").write_text(LEDGER)
    result = judge("generate.steps", "rejected drafts stay" + flaws, known=(tmp_path / "known.toml",))
    assert [finding.claim for finding in result.findings if finding.status == "fail"] == new
    assert [finding.claim for finding in result.findings if finding.status == "known"] == ["steps"]


def test_the_finding_names_the_first_wrong_generation_step(judge):
    [finding] = judge("generate.steps", "rejected drafts stay").findings
    assert (finding.input["generate"], finding.actual["step"]) == (3, 2)


@pytest.mark.parametrize(
    ("flaw", "key"), [("loses the cache of a joining row", "cached"), ("a cancelled row continues", "leaves")]
)
def test_a_continuous_batching_bug_shrinks_to_one_request(judge, flaw, key):
    [finding] = judge("cache.batch", flaw).findings
    assert [set(row) for row in finding.input["rows"]] == [{"prompt", "generate", key}]


@pytest.mark.parametrize(
    ("flaw", "rows", "summary"),
    [
        ("only the first stop", 1, "stops too late"),
        ("always reports length", 1, "reports finish_reason 'length' instead of 'stop'"),
        ("one limit for all", 2, "stops too "),
        ("finished rows continue", 2, "stops too late"),
    ],
)
def test_a_stopping_bug_is_found_and_described(judge, flaw, rows, summary):
    findings = judge("generate.stop", flaw).findings
    assert {(finding.status, len(finding.input["rows"])) for finding in findings} == {("fail", rows)}
    assert any(summary in finding.summary for finding in findings)


@pytest.mark.parametrize(
    ("flaw", "sampling"),
    [
        ("never reuses", {}),
        ("reuses only whole completions", {}),
        ("no reuse under a penalty", {"penalty": 1}),
    ],
)
def test_a_cache_miss_is_found_and_shrinks_to_two_requests(judge, flaw, sampling):
    finding = judge("cache.hit", flaw).findings[0]
    assert finding.status == "fail"
    assert (len(finding.input["requests"]), finding.input["sampling"]) == (2, sampling)
    assert "recomputes cached tokens" in finding.summary


def test_a_stop_string_ends_a_row_with_the_token_that_completes_it():
    row = {"says": list("a語b".encode()), "limit": 9, "stops": [[0]]}
    assert stop_cases.expected_completion(row, ["x", "語"]) == (list("a語".encode()), ["stop"])
    truncated = list("a語".encode())[:3]
    assert stop_cases.expected_completion(row | {"limit": 3}, ["語"]) == (truncated, ["length"])


def test_every_generated_batch_history_is_a_valid_stored_input():
    steps = ["merge", "select", "reorder", "repeat", "extract", "trim"]
    options = Options(effort=Effort.NIGHTLY)
    for source in batch_histories.batch_history_sources(options.effort, 10, 40, steps):
        for case in chain.from_iterable(source.input_batches(options)):
            assert input_validation_error(case, "batch history", None) is None


@pytest.mark.parametrize(
    "step", [["select", [2]], ["extend", [[1]]], ["extend", [[1], [2, 3]]], ["extract", [2, [1]]]]
)
def test_a_stored_history_must_match_the_number_of_rows(step):
    assert "2 rows" in input_validation_error([["extend", [[1], [2]]], step], "batch history", None)


def test_batch_history_signatures_remove_only_their_trigger():
    one, two = ["extend", [[1], [2]]], ["extend", [[3, 4], [5, 6]]]
    assert PrefillAfterSingleToken().without_trigger([two, one]) == [two, one]
    assert PrefillAfterSingleToken().without_trigger([one, two]) == [
        one,
        ["extend", [[3], [5]]],
        ["extend", [[4], [6]]],
    ]
    selected = UsesBatchCacheOperation(["select"], raises="IndexError")
    history = [one, ["select", [0, 1]], two]
    assert selected.without_trigger(history) == [one]
    assert selected.matches(history, {}, "IndexError: 0")
    assert not selected.matches(history, {}, "KeyError")
    assert not selected.matches(history, {}, {"error": 1})
