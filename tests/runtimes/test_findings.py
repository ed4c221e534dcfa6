"""The severity and the "why it matters" sentence that a real search gives its findings."""

import pytest
import support

from llm_conformance.harness.ledger import read_ledger


def findings(model, planted, **options):
    model.set("config.json", planted=[planted])
    with support.session("tokenizer", **options) as session:
        return support.judge(session, model.path, "fake", "roundtrip.text").findings


@pytest.mark.parametrize(
    ("planted", "severity", "effect"),
    [
        ("eats tabs", "high", "comes back changed"),
        # Its smallest input is a control character, but it loses ordinary letters too.
        ("eats all beyond ASCII", "high", "comes back changed"),
        ("raises on accents", "medium", "gets an error"),
    ],
)
def test_a_new_fault_gets_a_severity_and_an_effect_that_fit_it(model, planted, severity, effect):
    first, *_ = findings(model, planted)
    assert (first.severity, effect in first.effect) == (severity, True), first


def test_a_ledger_entry_overrides_the_severity(model, tmp_path):
    [new] = findings(model, "eats tabs")
    ledger = tmp_path / "known.toml"
    for line, severity in [("", "high"), ('severity = "low"\n', "low")]:
        ledger.write_text(new.entry.replace("[[known]]\n", f"[[known]]\n{line}"))
        [known] = findings(model, "eats tabs", known=(ledger,))
        assert (known.status, known.severity) == ("known", severity)


def test_suggested_entries_for_one_input_with_different_outputs_fit_in_one_ledger(model, tmp_path):
    ledger = tmp_path / "known.toml"
    ledger.write_text(
        "".join(findings(model, planted)[0].entry for planted in ("eats accents", "raises on accents"))
    )
    assert len(read_ledger([ledger])) == 2
