"""The ledger marks the faults that it lists as known, and no others."""

import runpy
import tomllib

import pytest
from fakes.models import write_model
from support import ROOT, command, judge, session

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS, ledger_schema_error, read_ledger
from llm_conformance.harness.rules import claim_input_type
from llm_conformance.reports.errors import UsageError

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


def judge_with_ledger(tmp_path, *faults, ledger=ENTRY, property="roundtrip.text"):
    (tmp_path / "known.toml").write_text(ledger)
    with session("tokenizer", known=(tmp_path / "known.toml",)) as fake:
        return judge(fake, write_model(tmp_path / "model", *faults), "fake", property)


def statuses(result):
    return [(finding.status, finding.input) for finding in result.findings]


def test_a_listed_fault_is_known(tmp_path):
    result = judge_with_ledger(tmp_path, "eats tabs")
    assert (result.status, statuses(result)) == ("known", [("known", "a\tb")])
    assert result.findings[0].count > 10


def test_a_second_fault_in_the_same_inputs_still_fails(tmp_path):
    result = judge_with_ledger(tmp_path, "eats tabs", "eats accents")
    assert (result.status, statuses(result)) == ("fail", [("fail", "\u0301"), ("known", "a\tb")])


def test_a_second_fault_in_the_same_pack_of_a_sweep_still_fails(tmp_path):
    ledger = ENTRY.replace("roundtrip.text", "roundtrip.every_id").replace("ordinary text", "single ids")
    ledger = ledger.replace('"a\\tb"', "[]")
    result = judge_with_ledger(
        tmp_path, "eats tabs", "undecodable id", ledger=ledger, property="roundtrip.every_id"
    )
    assert {finding.status for finding in result.findings} == {"known", "fail"}
    assert ("fail", [301]) in statuses(result)


def test_another_effect_of_the_same_trigger_still_fails(tmp_path):
    assert ("fail", "\ta") in statuses(judge_with_ledger(tmp_path, "eats a letter after a tab"))


def test_a_fixed_fault_makes_its_entry_stale(tmp_path):
    result = judge_with_ledger(tmp_path)
    assert (result.status, result.stale) == ("fixed", ["eats-tabs"])


def test_an_input_pinned_on_other_models_does_not_mark_the_entry_fixed(tmp_path):
    ledger = ENTRY + "pinned_on = { ordinary_tokens = 1 }"
    assert judge_with_ledger(tmp_path, ledger=ledger).status == "pass"
    assert statuses(judge_with_ledger(tmp_path, "eats tabs", ledger=ledger)) == [("known", "\t")]


@pytest.mark.parametrize("ledger", [ENTRY.replace(">=1", "<1"), ENTRY + 'model_type = ["llama"]'])
def test_an_entry_for_another_release_or_architecture_does_not_apply(tmp_path, ledger):
    assert judge_with_ledger(tmp_path, "eats tabs", ledger=ledger).status == "fail"


def test_the_symptoms_of_one_fault_share_an_entry(tmp_path):
    symptom = """
    [[known.symptom]]
    input = "\\u0301"
    signature = { name = "rewrites", pattern = '\\p{M}' }
    """
    result = judge_with_ledger(tmp_path, "eats tabs", "eats accents", ledger=ENTRY + symptom)
    assert result.status == "known"
    assert [finding.known["id"] for finding in result.findings] == ["eats-tabs", "eats-tabs"]


@pytest.mark.parametrize(("tiny", "status"), [("false", "known"), ("true", "fail")])
def test_only_on_accepts_a_model_that_matches_any_of_its_tables(tmp_path, tiny, status):
    ledger = ENTRY + f"only_on = [{{ sliding_window = true }}, {{ tiny = {tiny} }}]"
    assert judge_with_ledger(tmp_path, "eats tabs", ledger=ledger).status == status


@pytest.mark.parametrize(("override", "note"), [("", ""), ('severity = "low"', " **Severity: low.**")])
def test_the_page_of_known_failures_shows_a_severity_override(tmp_path, override, note):
    (tmp_path / "known.toml").write_text(ENTRY + override)
    [entry] = read_ledger([tmp_path / "known.toml"])
    row = runpy.run_path(str(ROOT / "scripts/known_failures.py"))["row"]
    assert row([entry]).endswith(f"| Tabs are lost.{note} |")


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
        (ENTRY.replace('"a\\tb"', "[1]"), "not valid for the claim"),
        (ENTRY.replace("pattern = '\\t'", "pattern = 1"), "signature.pattern"),
        (ENTRY + "stance = 'feature'", "stance"),
        (ENTRY + "only_on = { tiny = " + "[" * 900 + "]" * 900 + " }", "Cannot read"),
        (ENTRY + ENTRY.replace("format = 1", ""), "Two ledger entries"),
        (ENTRY + "symptom = [{ id = 'other' }]", "symptom"),
        (ENTRY + "symptom = [{ stance = 'feature' }]", "stance"),
        (ENTRY + "only_on = [{ tinny = true }]", "tinny"),
    ],
)
def test_an_invalid_ledger_is_rejected_with_the_cause(tmp_path, ledger, message):
    (tmp_path / "known.toml").write_text(ledger)
    with pytest.raises(UsageError, match=message):
        session(known=(tmp_path / "known.toml",))


@pytest.mark.parametrize(
    ("valid", "misspelled", "nearest"),
    [
        ('"fake"', '"transformer"', "'transformers'"),
        ("roundtrip.text", "roundtrip.txet", "'roundtrip.text'"),
        ("reason =", 'also = ["chat.agree"]\nreason =', "'chat.agrees'"),
        ("ordinary text", "ordinary texts", "'ordinary text'"),
    ],
)
def test_an_unknown_name_gives_a_warning_that_suggests_the_closest_one(tmp_path, valid, misspelled, nearest):
    (tmp_path / "known.toml").write_text(ENTRY.replace(valid, misspelled))
    with session("tokenizer", known=(tmp_path / "known.toml",)) as fake:
        [warning] = fake.warnings
    assert warning.endswith(f"Did you mean {nearest}?")


def test_the_command_prints_the_warning_and_continues(tmp_path):
    (tmp_path / "known.toml").write_text(ENTRY.replace('"fake"', '"tokeniser"'))
    flags = ["--runtime=files", "--property=special.ids", "--known=known.toml"]
    done = command("check", write_model(tmp_path / "model"), *flags, cwd=tmp_path)
    assert (done.returncode, "Did you mean 'tokenizers'?" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    "signature",
    [
        '"warm_feed", tokens = "any"',
        '"past_position", position = 1',
        '"with_options", any_of = ["a"]',
        '"in_batch", rows = "several"',
        '"whole_prompt_cached", raises = ""',
    ],
)
def test_a_signature_is_not_applied_to_another_kind_of_input(tmp_path, signature):
    result = judge_with_ledger(
        tmp_path, "eats tabs", ledger=ENTRY.replace("\"rewrites\", pattern = '\\t'", signature)
    )
    assert ({finding.status for finding in result.findings}, result.reason) == ({"fail"}, "")


@pytest.mark.parametrize(("fault", "status"), [("eats tabs", "known"), ("eats a letter after a tab", "fail")])
def test_differs_in_limits_which_differences_a_trigger_explains(tmp_path, fault, status):
    ledger = ENTRY.replace('"rewrites"', '"text"').replace("'\\t' }", "'\\t', differs_in = '\\t' }")
    assert judge_with_ledger(tmp_path, fault, ledger=ledger).status == status


def test_no_entry_is_marked_fixed_while_the_runtime_has_new_failures(tmp_path):
    result = judge_with_ledger(tmp_path, "eats accents")
    assert (result.status, result.stale) == ("fail", [])
    assert any("No fix is claimed for eats-tabs" in note for note in result.notes)


def test_the_built_in_ledger_passes_the_validation_of_user_ledgers():
    warnings = []
    assert {ledger_schema_error(tomllib.loads(file.read_text())) for file in BUILT_IN_LEDGERS} == {None}
    for entry in read_ledger(BUILT_IN_LEDGERS, warn=warnings.append):
        kind = claim_input_type(entry.property, entry.claim, entry.runtime)
        assert input_validation_error(entry.input, kind, installed_adapters()[entry.runtime]) is None, (
            entry.id
        )
        assert entry.stance and entry.basis, entry.id
    assert warnings == []
