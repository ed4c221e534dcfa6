"""What the terminal report shows by default, and what needs -v."""

from pathlib import Path

import pytest
from report_support import finding, result

from llm_conformance.reports.junit import render_junit_xml
from llm_conformance.reports.markdown import render_markdown
from llm_conformance.reports.results import Run, Severity, Status
from llm_conformance.reports.terminal import render_terminal_report

PYTEST_OWN_LINES = 22  # its header, a progress line for each runtime, and its last line


def report(*results, verdict="", verbose=False):
    return render_terminal_report(Run(list(results)), Path("out"), verdict, colour=False, verbose=verbose)


def known(name, severity):
    entry = {"id": name, "reason": f"Fault {name} is described {'at length ' * 20}. More.", "upstream": None}
    return finding(Status.KNOWN, known=entry, severity=severity)


@pytest.mark.parametrize("columns", [80, 200])
def test_a_passing_run_fits_one_screen_however_many_faults_are_known(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    cells = []
    for runtime in "abcdefghij":
        faults = [known(f"{runtime}-{level}-{n}", level) for level in reversed(Severity) for n in range(9)]
        warning = finding(Status.WARN, summary="This is risky. " * 20, severity=Severity.LOW)
        cells += [
            result("known", runtime=runtime, findings=faults, notes=["A tiny model stood in."]),
            result("warn", runtime=runtime, property="q", findings=[warning]),
            result("unsupported", runtime=runtime, property="r", reason=f"no such call in {runtime}"),
        ]
    text = report(*cells)
    assert len(text.splitlines()) <= 70 - PYTEST_OWN_LINES
    assert all(f"Fault {runtime}-high-0" in text for runtime in "abcdefghij") and "-low-" not in text
    assert "This is risky." in text and "Judged 20 of 30 cells" in text

    details = ["j-low-8", "A tiny model stood in.", "no such call in j"]
    assert not any(detail in text for detail in details)
    assert all(detail in report(*cells, verbose=True) for detail in details)


def test_a_new_fault_says_what_to_do_and_its_ledger_entry_needs_verbose():
    fault = finding(severity=Severity.HIGH, repro="repro/x", entry="[[known]]\nid = 'x'")
    cell = result("fail", findings=[fault])
    text = report(cell)
    assert "HIGH  p  r 1  m\n  It differs." in text and "out/repro/x/repro.py" in text
    assert "What to do" in text and "[[known]]" not in text
    assert "[[known]]" in report(cell, verbose=True)


def test_errors_missing_runtimes_and_fixed_faults_are_always_shown():
    text = report(
        result("error", reason="the server refused"),
        result("missing", runtime="s", reason="pip install s"),
        result("fixed", property="q", stale=["old-fault"]),
    )
    assert all(words in text for words in ("the server refused", "pip install s", "old-fault no longer"))


def test_a_run_that_judged_nothing_says_why():
    cell = result("unsupported", reason="the model has no chat template")
    assert "no chat template" in report(cell, verdict="Nothing was judged.")


@pytest.mark.parametrize(("expected", "actual"), [(49152, 49152), ([[0, 16]], [[0, 0]]), ([7, 16], [7, 0])])
def test_values_that_mean_nothing_alone_are_left_to_the_summary(expected, actual):
    run = Run([result("fail", findings=[finding(expected=expected, actual=actual)])])
    for text in (report(*run.results, verbose=True), render_markdown(run), render_junit_xml(run).decode()):
        assert "It differs." in text and str(expected) not in text


def test_texts_and_tokens_are_shown_side_by_side():
    ids = finding(expected=[1], actual=[2], pieces={"1": "a", "2": "b"}, claim="ids", input="x")
    text = report(result("fail", findings=[finding(), ids]))
    assert 'expected   "a b"\n  actual     "ab"' in text and 'actual     [2]  "b"' in text
