"""The ledger sets apart the faults that it lists, and no others."""

import pytest
from fakes.models import write_model
from support import judge, session

from llm_conformance.harness.errors import UsageError
from llm_conformance.harness.ledger import read_ledger

ENTRY = """
format = 1

[[known]]
id = "eats-tabs"
runtime = "fake"
versions = ">=1"
property = "roundtrip.text"
claim = "ordinary text"
input = "a\\tb"
signature = { name = "rewrites", pattern = '\\t' }
reason = "Tabs are lost."
"""


def run(tmp_path, *faults, ledger=ENTRY, property="roundtrip.text"):
    (tmp_path / "known.toml").write_text(ledger)
    with session("tokenizer", known=(tmp_path / "known.toml",)) as fake:
        return judge(fake, write_model(tmp_path / "model", *faults), "fake", property)


def statuses(result):
    return [(finding.status, finding.input) for finding in result.findings]


def test_a_listed_fault_is_known(tmp_path):
    result = run(tmp_path, "eats tabs")
    assert (result.status, statuses(result)) == ("known", [("known", "a\tb")])
    assert result.findings[0].count > 10


def test_a_second_fault_in_the_same_inputs_still_fails(tmp_path):
    result = run(tmp_path, "eats tabs", "eats accents")
    assert (result.status, statuses(result)) == ("fail", [("fail", "\u0301"), ("known", "a\tb")])


def test_a_second_fault_in_the_same_pack_of_a_sweep_still_fails(tmp_path):
    ledger = ENTRY.replace("roundtrip.text", "roundtrip.every_id").replace("ordinary text", "single ids")
    ledger = ledger.replace('"a\\tb"', "[]")
    result = run(tmp_path, "eats tabs", "undecodable id", ledger=ledger, property="roundtrip.every_id")
    assert {finding.status for finding in result.findings} == {"known", "fail"}
    assert ("fail", [301]) in statuses(result)


def test_another_effect_of_the_same_trigger_still_fails(tmp_path):
    assert ("fail", "\ta") in statuses(run(tmp_path, "eats a letter after a tab"))


def test_a_mended_fault_makes_its_entry_stale(tmp_path):
    result = run(tmp_path)
    assert (result.status, result.stale) == ("fixed", ["eats-tabs"])


def test_a_pin_for_other_models_proves_nothing(tmp_path):
    ledger = ENTRY + "pinned_on = { ordinary_tokens = 1 }"
    assert run(tmp_path, ledger=ledger).status == "pass"
    assert statuses(run(tmp_path, "eats tabs", ledger=ledger)) == [("known", "\t")]


@pytest.mark.parametrize("ledger", [ENTRY.replace(">=1", "<1"), ENTRY + 'model_type = ["llama"]'])
def test_an_entry_for_another_release_or_architecture_does_not_apply(tmp_path, ledger):
    assert run(tmp_path, "eats tabs", ledger=ledger).status == "fail"


def test_a_ledger_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "known.toml").write_bytes(ENTRY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [entry.input for entry in read_ledger([tmp_path / "known.toml"])] == ["a\tb"]


@pytest.mark.parametrize(
    ("ledger", "message"),
    [
        ("[[known", "Cannot read"),
        (ENTRY.replace("reason", "raeson"), "raeson|reason"),
        (ENTRY.replace("format = 1", "format = 2"), "format"),
        (ENTRY.replace(">=1", "any"), "eats-tabs"),
        (ENTRY.replace("rewrites", "guess"), "no signature 'guess'"),
        (ENTRY.replace("'\\t'", "'('"), "eats-tabs"),
        (ENTRY.replace("roundtrip.text", "roundtrip.txet"), "roundtrip.txet"),
        (ENTRY + ENTRY.replace("format = 1", ""), "Two ledger entries"),
    ],
)
def test_a_wrong_ledger_is_refused_with_the_cause(tmp_path, ledger, message):
    (tmp_path / "known.toml").write_text(ledger)
    with pytest.raises(UsageError, match=message):
        session(known=(tmp_path / "known.toml",))
