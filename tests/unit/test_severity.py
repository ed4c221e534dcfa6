"""A finding's severity follows from its symptom and its input."""

import tomllib

import pytest
from report_support import finding, result
from support import TESTS

from llm_conformance.harness.rules import properties, suites_folder
from llm_conformance.reports import severity
from llm_conformance.reports.changes import compare_runs
from llm_conformance.reports.junit import render_junit_xml
from llm_conformance.reports.markdown import render_markdown
from llm_conformance.reports.merge import read_result_files
from llm_conformance.reports.publish import write_all_reports
from llm_conformance.reports.results import Run, Severity, Status
from llm_conformance.reports.terminal import render_terminal_report


def tokens(*pieces):
    return {"input": list(range(len(pieces))), "pieces": {str(id): text for id, text in enumerate(pieces)}}


def with_options(**options):
    return {"input": {"prompts": [[8]], "options": options}}


CASES = {
    "a crash": ("high", "serve.text", {"kind": "crash"}),
    "a hang": ("high", "roundtrip.text", {"kind": "hang"}),
    "a server that dies after an error": (
        "high",
        "serve.concurrent",
        {"kind": "raises ServerError", "actual": "ServerError: HTTP 500, and then it answers nothing"},
    ),
    "lost text": ("high", "roundtrip.text", {}),
    "wrong ids in Vietnamese": ("high", "agreement.encode", {"input": " việc"}),
    "wrong ids in Thai": ("high", "agreement.encode", {"input": "สิ"}),
    "wrong ids for an emoji": ("high", "agreement.encode", {"input": "a 🥳❤️"}),
    "a character split over tokens": ("high", "roundtrip.stream", tokens("\\xe8\\xaa", "\\x9e")),
    "a generated special token": ("high", "agreement.decode", tokens("<|eot_id|>")),
    "a chat prompt's special tokens": (
        "high",
        "agreement.encode",
        {"claim": "special tokens", "input": "<|user|>\nHi"},
    ),
    "wrong logits with one option": ("high", "cache.reuse", with_options(kv_bits=8)),
    "every newline lost": ("high", "serve.text", {"expected": "\n", "actual": ""}),
    "indentation lost": ("high", "roundtrip.stream", {"expected": "\n a", "actual": "\na"}),
    "a space lost from a prompt": ("high", "chat.agrees", {"expected": " a", "actual": "a"}),
    "wrong logits with two options": ("medium", "cache.reuse", with_options(kv_bits=8, beams=2)),
    "a wrong NUL": ("medium", "roundtrip.stream", tokens("a", "\0")),
    "half a character": ("medium", "roundtrip.stream", tokens("\\xe8", "a")),
    "a row without a token": ("medium", "roundtrip.stream", tokens("")),
    "a decomposed accent": ("medium", "agreement.encode", {"input": "a\u0301"}),
    "a rare script": ("medium", "agreement.encode", {"input": "\u1c89's"}),
    "a marker in an argument": ("medium", "tools.parse", {"input": {"word": "a </tool_call>"}}),
    "a crash on a long run": ("medium", "roundtrip.long_runs", {"kind": "crash"}),
    "an error": ("medium", "tools.parse", {"kind": "raises ServerError"}),
    "a cache miss": ("medium", "cache.hit", {}),
    "an error on a reserved token": (
        "low",
        "roundtrip.every_id",
        {"kind": "raises KeyError", **tokens("<|reserved_special_token_3|>")},
    ),
    "a slow long run": ("low", "roundtrip.long_runs", {"claim": "growth"}),
    "a trimmed answer": ("low", "serve.text", {"expected": " a", "actual": "a"}),
    "a warning": ("low", "chat.prefix", {"status": Status.WARN}),
}


@pytest.mark.parametrize(("expected", "property", "fields"), CASES.values(), ids=CASES)
def test_the_severity_of(expected, property, fields):
    assert severity.severity_of(result("fail", property=property), finding(**fields)) == expected


def test_the_checks_that_severities_and_effects_name_exist():
    claims = {(id, label) for id, rules in properties().items() for rule in rules for label in rule.inputs}
    named = {name for key, names in vars(severity).items() if key.startswith("CHECKS_") for name in names}
    assert named and named <= {name for pair in claims for name in pair}
    effects = tomllib.loads((suites_folder() / "effects.toml").read_text())
    assert set(effects) <= {key for id, label in claims for key in (id, f"{id}: {label}")}
    assert [pair for pair in claims if pair[0] not in effects and ": ".join(pair) not in effects] == []


def test_a_file_of_an_earlier_release_gets_severities():
    [run] = read_result_files([TESTS / "format_1/run/results.json"]).values()
    by_entry = {f.known["id"]: f.severity for cell in run.results for f in cell.findings if f.known}
    assert by_entry["torchtune-generate-pads-with-id-0"] == "high"
    assert by_entry["tiktoken-panics-on-long-whitespace"] == "low"


def test_a_stored_severity_is_not_derived_again(tmp_path):
    write_all_reports(
        Run([result("fail", findings=[finding(severity=Severity.LOW, kind="crash")])]), tmp_path
    )
    [run] = read_result_files([tmp_path]).values()
    assert run.results[0].findings[0].severity is Severity.LOW


def test_every_text_report_lists_the_worst_fault_first(tmp_path):
    findings = [
        finding(severity=level, summary=f"Fault {level}.", claim=level, expected=1, actual=[2])
        for level in reversed(Severity)
    ]
    one_cell = Run([result("fail", findings=findings)])
    cells = Run([result("fail", property=found.claim, findings=[found]) for found in findings])
    reports = [
        render_terminal_report(one_cell, tmp_path, "", colour=False),
        render_markdown(one_cell),
        render_junit_xml(one_cell).decode(),
        " ".join(change.detail for change in compare_runs(Run(), cells).newly_failing),
    ]
    for report in reports:
        assert report.index("Fault high") < report.index("Fault medium") < report.index("Fault low")
