"""cache.batch, cache.hit and the generate suite fail on a flawed toy runtime, and pass on the healthy one."""

from itertools import chain

import pytest
import support
from fakes import toy_generation

from llm_conformance.harness.inputs import flaw_in
from llm_conformance.harness.ledger.signatures.caches import InRows, SeveralAfterOne
from llm_conformance.harness.options import Effort, Options
from llm_conformance.suites.model import batch_histories, speeches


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
def test_a_healthy_runtime_passes(judge, property):
    result = judge(property, effort=Effort.DEFAULT)
    assert (result.status, result.findings) == ("pass", []), result.reason


def test_healthy_rows_pass(judge_rows):
    assert judge_rows("window").status == "pass"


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
def test_a_fault_of_rows_shrinks_to_the_steps_that_it_needs(judge_rows, flaw, steps):
    assert steps in [[step for step, _ in finding.input] for finding in judge_rows(flaw).findings]


@pytest.mark.parametrize(
    ("flaw", "claim", "options"),
    [
        ("ends a token early", "steps", {}),
        ("logprobs are logits", "steps", {}),
        ("takes the second best", "steps", {}),
        ("rejected drafts stay", "steps", {"draft": 1}),
        ("beams share a cache", "steps", {"num_beams": 2}),
        ("beams never branch", "beams", {"num_beams": 2}),
        ("never drafts", "option applies", {"draft": 1}),
    ],
)
def test_a_fault_of_a_step(judge, flaw, claim, options):
    finding = judge("generate.steps", flaw).findings[0]
    assert (finding.status, finding.claim, finding.input["options"]) == ("fail", claim, options)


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
def test_beam_search_is_judged_beside_a_known_fault(judge, tmp_path, flaws, new):
    (tmp_path / "known.toml").write_text(LEDGER)
    result = judge("generate.steps", "rejected drafts stay" + flaws, known=(tmp_path / "known.toml",))
    assert [finding.claim for finding in result.findings if finding.status == "fail"] == new
    assert [finding.claim for finding in result.findings if finding.status == "known"] == ["steps"]


def test_a_fault_of_a_later_step_is_placed(judge):
    [finding] = judge("generate.steps", "rejected drafts stay").findings
    assert (finding.input["generate"], finding.actual["step"]) == (3, 2)


@pytest.mark.parametrize(
    ("flaw", "key"), [("a joining cache is lost", "cached"), ("a cancelled row goes on", "leaves")]
)
def test_a_fault_of_a_running_batch(judge, flaw, key):
    [finding] = judge("cache.batch", flaw).findings
    assert [set(row) for row in finding.input["rows"]] == [{"prompt", "generate", key}]


@pytest.mark.parametrize(
    ("flaw", "rows"),
    [
        ("only the first stop", 1),
        ("always says length", 1),
        ("one limit for all", 2),
        ("finished rows go on", 2),
    ],
)
def test_a_fault_of_stopping(judge, flaw, rows):
    findings = judge("generate.stop", flaw).findings
    assert {(finding.status, len(finding.input["rows"])) for finding in findings} == {("fail", rows)}


@pytest.mark.parametrize(
    ("flaw", "sampling"),
    [("never reuses", {}), ("reuses only whole answers", {}), ("no reuse under a penalty", {"penalty": 1})],
)
def test_a_cache_that_misses(judge, flaw, sampling):
    finding = judge("cache.hit", flaw).findings[0]
    assert (finding.status, len(finding.input["requests"]), finding.input["sampling"]) == (
        "fail",
        2,
        sampling,
    )


def test_a_stop_string_ends_a_row_with_the_token_that_completes_it():
    row = {"says": list("a語b".encode()), "limit": 9, "stops": [[0]]}
    assert speeches.ending(row, ["x", "語"]) == [list("a語".encode()), ["stop"]]
    assert speeches.ending(row | {"limit": 3}, ["語"]) == [list("a語".encode())[:3], ["length"]]


def test_every_drawn_history_is_one_that_a_stored_case_may_hold():
    kinds, options = (
        ["merge", "select", "reorder", "repeat", "extract", "trim"],
        Options(effort=Effort.NIGHTLY),
    )
    for source in batch_histories.batch_histories(options.effort, 10, 40, kinds):
        for case in chain.from_iterable(source.batches(options)):
            assert flaw_in(case, "batch history", None) is None


@pytest.mark.parametrize(
    "step", [["select", [2]], ["extend", [[1]]], ["extend", [[1], [2, 3]]], ["extract", [2, [1]]]]
)
def test_a_stored_history_must_fit_its_rows(step):
    assert "2 rows" in flaw_in([["extend", [[1], [2]]], step], "batch history", None)


def test_signatures_of_rows_take_out_their_trigger_alone():
    one, two = ["extend", [[1], [2]]], ["extend", [[3, 4], [5, 6]]]
    assert SeveralAfterOne().without([two, one]) == [two, one]
    assert SeveralAfterOne().without([one, two]) == [one, ["extend", [[3], [5]]], ["extend", [[4], [6]]]]
    selected = InRows(["select"], raises="IndexError")
    history = [one, ["select", [0, 1]], two]
    assert selected.without(history) == [one]
    assert [selected.matches(history, {}, got) for got in ("IndexError: 0", "KeyError", {"error": 1})] == [
        True,
        False,
        False,
    ]
