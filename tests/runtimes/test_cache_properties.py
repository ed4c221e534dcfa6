"""Tests cache.prefix and cache.history on a toy runtime with injected bugs."""

from dataclasses import replace

import pytest
import support
from fakes import toy_cache

from llm_conformance.harness.options import Effort
from llm_conformance.suites.model.histories import plan_from_history

PREFIX, HISTORY = "cache.prefix", "cache.history"


@pytest.fixture(scope="module")
def judge():
    with support.session("toy_cache", effort=Effort.DEFAULT) as session:
        yield lambda flaws, property: support.judge(session, f"tiny:{flaws}", "toy-cache", property)


def judge_with_options(flaws, property, **options):
    with support.session("toy_cache", **options) as session:
        return support.judge(session, f"tiny:{flaws}", "toy-cache", property)


def step_sizes(finding):
    return [size for _, size in plan_from_history(finding.input)]


@pytest.mark.parametrize("property", [PREFIX, HISTORY])
@pytest.mark.parametrize("variant", ["healthy", "window", "last_row_only"])
def test_a_correct_cache_passes(judge, variant, property):
    result = judge(variant, property)
    assert (result.status, result.reason) == ("pass", "")
    assert result.cases > 20


SHRUNK_SIZES_BY_BUG = {
    "position_off_by_one": [1, 1],
    "stale_token": [1, 1, 1],
    "non_causal_mask": [1, 2],
    "dropped_entry": [1, 1],
}


@pytest.mark.parametrize("flaw", SHRUNK_SIZES_BY_BUG)
@pytest.mark.parametrize("rows", ["", "+last_row_only"])
def test_each_injected_bug_is_found_and_shrunk(judge, flaw, rows):
    result = judge(flaw + rows, PREFIX)
    [finding] = result.findings
    assert result.status == "fail"
    assert step_sizes(finding) == SHRUNK_SIZES_BY_BUG[flaw]
    tokens = [token for chunk in finding.input for token in chunk]
    assert len(set(tokens)) == len(tokens)


@pytest.mark.parametrize("flaw", SHRUNK_SIZES_BY_BUG)
def test_quick_effort_finds_each_injected_bug(flaw):
    assert judge_with_options(flaw, PREFIX, effort=Effort.QUICK).status == "fail"


@pytest.mark.parametrize(
    ("flaw", "steps"),
    [
        ("trim_keeps_position", ["extend", "trim", "extend"]),
        ("reset_keeps_entries", ["extend", "reset", "extend"]),
        ("load_forgets_position", ["extend", "save", "load", "extend"]),
        ("fork_shares_entries", ["extend", "fork", "trim", "switch", "extend"]),
    ],
)
def test_a_bug_in_a_cache_operation_shrinks_to_the_fewest_steps(judge, flaw, steps):
    [finding] = judge(flaw, HISTORY).findings
    assert [step for step, _ in finding.input] == steps
    assert judge(flaw, PREFIX).status == "pass"


def test_a_bug_in_cache_reallocation_is_found(judge):
    [finding] = judge("entry_lost_on_growth", PREFIX).findings
    assert step_sizes(finding) == [256, 1]


def test_the_summary_says_where_and_for_which_chunk_sizes_logits_are_wrong(judge):
    [several] = judge("non_causal_mask", PREFIX).findings
    assert "Feeding one token at a time works, but feeding several at once does not" in several.summary
    [window] = judge("window_only_in_cache", PREFIX).findings
    assert "at position 8, which is the sliding window size" in window.summary
    assert [size > 1e-3 for size in window.actual["error_by_position"]] == [False] * 8 + [True]


def test_nan_logits_fail(judge):
    [finding] = judge("nan", PREFIX).findings
    assert finding.actual["error"] is None
    assert "NaN" in finding.summary


def test_a_declared_trim_refusal_passes_and_hides_no_other_bug(judge):
    result = judge("refuses_trim", HISTORY)
    assert (result.status, result.outcomes.left_out) == ("pass", ["default-cache-trim"])
    assert judge("refuses_trim+fork_shares_entries", HISTORY).status == "fail"


def test_a_history_that_ends_at_a_refused_trim_is_not_judged(judge):
    result = judge("refuses_trim_past_window", HISTORY)
    assert result.status == "pass"
    assert 0 < result.outcomes.not_judged["trim-refused"] < result.cases / 4
    assert judge("refuses_trim_past_window+trim_keeps_position", HISTORY).status == "fail"


@pytest.mark.parametrize(
    ("flaws", "property"),
    [
        ("returns_one_pass", PREFIX),
        ("stops_at_fork", HISTORY),
        ("stops_at_fork+refuses_trim_past_window", HISTORY),
        ("extract_returns_nothing", "cache.batch"),
    ],
)
def test_missing_passes_fail(judge, flaws, property):
    result = judge(flaws, property)
    assert result.status == "fail"
    assert [finding.actual["error"] for finding in result.findings] == [None] * len(result.findings)


@pytest.mark.parametrize(
    ("flaw", "reason"), [("bidirectional", "not causal"), ("ignores_prefix", "could not be detected")]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_failed_sanity_check_is_an_error(flaw, reason, dtype):
    result = judge_with_options(flaw, HISTORY, dtype=dtype)
    assert (result.status, result.cases) == ("error", 0)
    assert reason in result.reason


def test_non_causal_attention_is_a_finding(judge):
    [finding] = judge("bidirectional", PREFIX).findings
    assert (finding.status, finding.claim) == ("fail", "causal")


def test_without_an_uncached_pass_splits_are_compared_with_one_cached_pass(judge):
    assert judge("needs_a_cache", PREFIX).status == "error"
    [finding] = judge("needs_a_cache+dropped_entry", PREFIX).findings
    assert step_sizes(finding) == [1, 1]


def test_a_rollback_that_is_wrong_only_past_the_window_is_found(judge):
    assert judge("supports_rollback", HISTORY).status == "pass"
    [finding] = judge("supports_rollback+short_rollback_past_window", HISTORY).findings
    assert (finding.claim, sum(step_sizes(finding)[:2])) == ("rollback", 9)


def test_a_twin_is_widened_only_if_it_is_insensitive_to_its_prefix(judge):
    assert judge("ignores_prefix_when_narrow", PREFIX).status == "pass"
    assert judge("ignores_prefix_when_narrow+dropped_entry", PREFIX).status == "fail"
    assert [finding.claim for finding in judge("bidirectional_when_narrow", PREFIX).findings] == ["causal"]


@pytest.mark.parametrize(
    ("flaw", "prefix", "history"),
    [("", "pass", "pass"), ("quantizing_raises", "fail", "error"), ("quantizing_garbles", "fail", "pass")],
)
def test_non_default_cache_classes_are_checked_at_any_effort(flaw, prefix, history):
    assert judge_with_options(f"quantizes+{flaw}", PREFIX).status == prefix
    assert judge_with_options(f"quantizes+{flaw}", HISTORY).status == history


GAPS = """
architectures = ["refuses_trim", "refuses_trim+window", "bidirectional", "bidirectional+window"]

[[gap]]
id = "default-cache-trim"
on = ["refuses_trim+window"]
refusal = true
reason = "it has a window"

[[gap]]
id = "causal-attention"
on = ["bidirectional+window"]
reason = "it is an encoder"
"""


@pytest.mark.parametrize(
    ("model_type", "status"),
    [
        ("refuses_trim+window", "pass"),
        ("refuses_trim", "error"),  # the tested release can trim this type
        ("refuses_trim+new", "pass"),  # an explicit refusal is accepted for a type that gaps.toml lacks
        ("bidirectional+window", "unsupported"),
        ("bidirectional", "error"),
        ("bidirectional+new", "error"),
    ],
)
def test_only_a_declared_gap_is_accepted(tmp_path, monkeypatch, model_type, status):
    (tmp_path / "gaps.toml").write_text(GAPS)
    monkeypatch.setattr(toy_cache, "ADAPTER", replace(toy_cache.ADAPTER, gaps=tmp_path / "gaps.toml"))
    assert judge_with_options(model_type, HISTORY).status == status


def test_a_tie_is_not_judged(judge):
    result = judge("tie", PREFIX)
    assert (result.status, result.findings) == ("error", [])  # nearly every case of this twin has a tie
    assert list(result.outcomes.not_judged) == ["top-k-tie"]


@pytest.mark.parametrize("flaw", ["wrong_for_one_seed", "wrong_key_selection"])
def test_a_bug_that_meets_only_one_condition_for_a_tie_fails(judge, flaw):
    assert judge(flaw, PREFIX).status == "fail"


@pytest.mark.parametrize("flaw", ["crash", "crash_when_narrow"])
def test_an_exception_is_a_finding_even_if_a_wider_twin_works(judge, flaw):
    [finding] = judge(flaw, PREFIX).findings
    assert (finding.status, finding.kind, step_sizes(finding)) == ("fail", "raises ValueError", [1, 1])


def test_a_wrong_uncached_pass_is_one_finding_and_the_cache_is_still_judged(judge):
    [finding] = judge("cached_pass_differs", PREFIX).findings
    assert finding.claim == "one pass"
    assert judge("cached_pass_differs", HISTORY).status == "pass"
    both = judge("cached_pass_differs+position_off_by_one", PREFIX)
    assert [finding.claim for finding in both.findings] == ["one pass", "split"]


def test_the_tolerance_follows_measured_noise():
    assert judge_with_options("healthy", PREFIX, dtype="float16").status == "pass"
    assert judge_with_options("position_off_by_one", PREFIX, dtype="float16").status == "fail"
    noisy = judge_with_options("position_off_by_one", PREFIX, dtype="bfloat16")
    assert noisy.status == "unsupported"
    assert "could hide a cache bug" in noisy.reason
    # Bugs cause smaller errors with trained weights, so the same noise can hide them there.
    assert (
        "could hide a cache bug"
        in judge_with_options("healthy", PREFIX, dtype="float16", real_weights=True).reason
    )


LEDGER = """
[[known]]
id = "toy"
runtime = "toy-cache"
versions = ""
property = "cache.prefix"
also = ["cache.history"]
claim = "split"
input = [[8], [45, 82]]
signature = { name = "warm_feed", tokens = "several" }
reason = "The causal mask is not applied."
"""


@pytest.mark.parametrize(
    ("flaws", "property", "status"),
    [
        ("non_causal_mask", PREFIX, "known"),
        ("non_causal_mask", HISTORY, "known"),
        ("non_causal_mask+window_only_in_cache", PREFIX, "fail"),
        ("non_causal_mask+trim_keeps_position", HISTORY, "fail"),
        ("non_causal_mask+huge_logits", PREFIX, "fail"),
        ("healthy", PREFIX, "fixed"),
        ("window_only_in_cache", PREFIX, "fail"),
    ],
)
def test_a_known_fault_hides_no_other(tmp_path, flaws, property, status):
    (tmp_path / "known.toml").write_text(LEDGER)
    result = judge_with_options(flaws, property, known=(tmp_path / "known.toml",))
    assert (result.status, bool(result.stale)) == (status, status == "fixed")


@pytest.mark.parametrize(
    ("size", "flaws", "status"),
    [
        ("max_error = 8", "non_causal_mask", "known"),
        ("max_error = 8", "nan", "fail"),
        ("max_error = 0.01", "non_causal_mask", "fail"),
    ],
)
def test_a_ledger_entry_does_not_match_an_error_above_its_max_error(tmp_path, size, flaws, status):
    (tmp_path / "known.toml").write_text(LEDGER + size)
    result = judge_with_options(flaws, PREFIX, known=(tmp_path / "known.toml",))
    assert {finding.status for finding in result.findings} == {status}
