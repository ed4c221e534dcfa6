"""cache.prefix and cache.history, on a toy runtime with planted flaws."""

from dataclasses import replace

import pytest
import support
from fakes import toy_cache

from llm_conformance.harness.options import Effort
from llm_conformance.suites.model.histories import plan_of

PREFIX, HISTORY = "cache.prefix", "cache.history"


@pytest.fixture(scope="module")
def judge():
    with support.session("toy_cache", effort=Effort.DEFAULT) as session:
        yield lambda flaws, property: support.judge(session, f"tiny:{flaws}", "toy-cache", property)


def judge_with(flaws, property, **options):
    with support.session("toy_cache", **options) as session:
        return support.judge(session, f"tiny:{flaws}", "toy-cache", property)


def sizes(finding):
    return [size for _, size in plan_of(finding.input)]


@pytest.mark.parametrize("property", [PREFIX, HISTORY])
@pytest.mark.parametrize("variant", ["healthy", "window", "last_row_only"])
def test_a_healthy_cache_passes(judge, variant, property):
    result = judge(variant, property)
    assert (result.status, result.reason) == ("pass", "")
    assert result.cases > 20


PLANTED = {
    "position_off_by_one": [1, 1],
    "stale_token": [1, 1, 1],
    "non_causal_mask": [1, 2],
    "dropped_entry": [1, 1],
}


@pytest.mark.parametrize("flaw", PLANTED)
@pytest.mark.parametrize("rows", ["", "+last_row_only"])
def test_each_planted_bug_is_found_and_shrunk(judge, flaw, rows):
    result = judge(flaw + rows, PREFIX)
    [finding] = result.findings
    assert result.status == "fail"
    assert sizes(finding) == PLANTED[flaw]
    tokens = [token for chunk in finding.input for token in chunk]
    assert len(set(tokens)) == len(tokens)


@pytest.mark.parametrize("flaw", PLANTED)
def test_quick_effort_finds_them_too(flaw):
    assert judge_with(flaw, PREFIX, effort=Effort.QUICK).status == "fail"


@pytest.mark.parametrize(
    ("flaw", "steps"),
    [
        ("trim_keeps_position", ["extend", "trim", "extend"]),
        ("reset_keeps_entries", ["extend", "reset", "extend"]),
        ("load_forgets_position", ["extend", "save", "load", "extend"]),
        ("fork_shares_entries", ["extend", "fork", "trim", "switch", "extend"]),
    ],
)
def test_a_bug_of_histories_is_shrunk_to_the_fewest_steps(judge, flaw, steps):
    [finding] = judge(flaw, HISTORY).findings
    assert [step for step, _ in finding.input] == steps
    assert judge(flaw, PREFIX).status == "pass"


def test_a_fault_where_the_cache_grows_is_found(judge):
    [finding] = judge("lost_on_growth", PREFIX).findings
    assert sizes(finding) == [256, 1]


def test_the_finding_says_what_the_controls_showed(judge):
    [several] = judge("non_causal_mask", PREFIX).findings
    assert "Single steps are right, several tokens at once are not" in several.summary
    [window] = judge("window_only_in_cache", PREFIX).findings
    assert "from position 8, the size of a twin's windows" in window.summary
    assert [e > 1e-3 for e in window.actual["error_by_position"]] == [False] * 8 + [True]


def test_nan_fails(judge):
    [finding] = judge("nan", PREFIX).findings
    assert finding.actual["error"] is None
    assert "NaN" in finding.summary


def test_a_refused_trim_is_no_fault_and_hides_none(judge):
    result = judge("refuses_trim", HISTORY)
    assert result.status == "pass"
    assert any(note.startswith("The default cache refuses to be trimmed") for note in result.notes)
    assert judge("refuses_trim+fork_shares_entries", HISTORY).status == "fail"


@pytest.mark.parametrize(
    ("flaw", "reason"), [("bidirectional", "not causal"), ("ignores_prefix", "no power")]
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_failed_control_is_an_error(flaw, reason, dtype):
    result = judge_with(flaw, HISTORY, dtype=dtype)
    assert (result.status, result.cases) == ("error", 0)
    assert reason in result.reason


def test_a_pass_that_sees_ahead_is_a_finding(judge):
    [finding] = judge("bidirectional", PREFIX).findings
    assert (finding.claim, sizes(finding)) == ("causal", [1, 1])


def test_without_an_uncached_pass_splits_are_held_against_one_pass(judge):
    assert judge("needs_a_cache", PREFIX).status == "error"
    [finding] = judge("needs_a_cache+dropped_entry", PREFIX).findings
    assert sizes(finding) == [1, 1]


def test_a_rollback_that_is_wrong_only_past_the_window(judge):
    assert judge("records", HISTORY).status == "pass"
    [finding] = judge("records+undoes_too_little_past_window", HISTORY).findings
    assert (finding.claim, sum(sizes(finding)[:2])) == ("rollback", 9)


def test_a_control_that_fails_only_in_a_narrow_twin_is_run_on_a_wider_one(judge):
    assert judge("bidirectional_when_small", PREFIX).status == "pass"
    assert judge("bidirectional_when_small+dropped_entry", PREFIX).status == "fail"


@pytest.mark.parametrize(
    ("flaw", "prefix", "history"),
    [("", "pass", "pass"), ("quantizing_raises", "fail", "error"), ("quantizing_garbles", "fail", "pass")],
)
def test_a_class_besides_the_default_must_work_at_any_effort(flaw, prefix, history):
    assert [judge_with(f"quantizes+{flaw}", each).status for each in (PREFIX, HISTORY)] == [prefix, history]


GAPS = """
architectures = ["refuses_trim", "refuses_trim+window", "bidirectional", "bidirectional+window"]

[[gap]]
shows = "^the default cache refuses to be trimmed"
on = ["refuses_trim+window"]
refusal = true
reason = "it has a window"

[[gap]]
shows = "^the uncached pass is not causal"
on = ["bidirectional+window"]
reason = "it is an encoder"
"""


@pytest.mark.parametrize(
    ("model_type", "status"),
    [
        ("refuses_trim+window", "pass"),
        ("refuses_trim", "error"),  # the tested release trims it
        ("refuses_trim+new", "pass"),  # a refusal in the runtime's own words, for a type that is new
        ("bidirectional+window", "unsupported"),
        ("bidirectional", "error"),
        ("bidirectional+new", "error"),
    ],
)
def test_only_a_listed_gap_is_excused(tmp_path, monkeypatch, model_type, status):
    (tmp_path / "gaps.toml").write_text(GAPS)
    monkeypatch.setattr(toy_cache, "ADAPTER", replace(toy_cache.ADAPTER, gaps=tmp_path / "gaps.toml"))
    assert judge_with(model_type, HISTORY).status == status


def test_a_difference_that_goes_with_the_weight_seed_is_no_finding(judge):
    result = judge("tie", PREFIX)
    assert (result.status, result.findings) == ("pass", [])
    assert any("other weights" in note for note in result.notes)


def test_a_crash_is_a_finding_unless_a_larger_twin_is_right(judge):
    [finding] = judge("crash", PREFIX).findings
    assert (finding.kind, sizes(finding)) == ("raises ValueError", [1, 1])
    result = judge("crash_when_small", PREFIX)
    assert (result.status, result.findings) == ("pass", [])
    assert any("larger twin" in note for note in result.notes)


def test_a_wrong_uncached_pass_is_one_finding_and_the_cache_is_still_judged(judge):
    [finding] = judge("other_model", PREFIX).findings
    assert finding.claim == "one pass"
    assert judge("other_model", HISTORY).status == "pass"
    both = judge("other_model+position_off_by_one", PREFIX)
    assert [finding.claim for finding in both.findings] == ["one pass", "split"]


def test_the_tolerance_follows_measured_noise():
    assert judge_with("healthy", PREFIX, dtype="float16").status == "pass"
    assert judge_with("position_off_by_one", PREFIX, dtype="float16").status == "fail"
    noisy = judge_with("position_off_by_one", PREFIX, dtype="bfloat16")
    assert noisy.status == "unsupported"
    assert "cannot be judged" in noisy.reason
    # Bugs are fainter under trained weights, so there the same noise can be too much.
    assert "cannot be judged" in judge_with("healthy", PREFIX, dtype="float16", real_weights=True).reason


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
reason = "The mask is left out."
"""


@pytest.mark.parametrize(
    ("flaws", "property", "status"),
    [
        ("non_causal_mask", PREFIX, "known"),
        ("non_causal_mask", HISTORY, "known"),
        ("non_causal_mask+window_only_in_cache", PREFIX, "fail"),
        ("non_causal_mask+trim_keeps_position", HISTORY, "fail"),
        ("non_causal_mask+huge", PREFIX, "fail"),
        ("healthy", PREFIX, "fixed"),
        ("window_only_in_cache", PREFIX, "fail"),
    ],
)
def test_a_known_fault_hides_no_other(tmp_path, flaws, property, status):
    (tmp_path / "known.toml").write_text(LEDGER)
    result = judge_with(flaws, property, known=(tmp_path / "known.toml",))
    assert (result.status, bool(result.stale)) == (status, status == "fixed")


@pytest.mark.parametrize(
    ("size", "flaws", "status"),
    [
        ("max_error = 8", "non_causal_mask", "known"),
        ("max_error = 8", "nan", "fail"),
        ("max_error = 0.01", "non_causal_mask", "fail"),
    ],
)
def test_an_entry_takes_no_error_larger_than_its_own(tmp_path, size, flaws, status):
    (tmp_path / "known.toml").write_text(LEDGER + size)
    result = judge_with(flaws, PREFIX, known=(tmp_path / "known.toml",))
    assert {finding.status for finding in result.findings} == {status}
