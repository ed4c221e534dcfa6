"""results.json, and the `report` and `diff` commands."""

import json
import os
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from report_support import HOSTILE, acts_on_a_terminal, finding, hostile_run, result

from llm_conformance.harness.cli import main
from llm_conformance.reports import markdown, terminal
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import load_json_schema
from llm_conformance.reports.junit import render_junit_xml
from llm_conformance.reports.merge import merge_runs, read_result_files
from llm_conformance.reports.publish import REPORT_FILE_HEADER_PATTERNS, save_results_json, write_all_reports
from llm_conformance.reports.results import Finding, Result, Run, Status
from llm_conformance.reports.text import escape_unprintable


def read(path):
    return merge_runs(read_result_files([path]).values())


def written(folder, *results, **fields):
    save_results_json(Run(list(results), **fields), folder)
    return str(folder / "results.json")


def test_the_schema_describes_every_field():
    described = load_json_schema("results")
    jsonschema.Draft202012Validator.check_schema(described)
    assert described["properties"].keys() == {"format", *Run.__dataclass_fields__}
    assert described["$defs"]["result"]["properties"].keys() == Result.__dataclass_fields__.keys()
    assert described["$defs"]["finding"]["properties"].keys() == Finding.__dataclass_fields__.keys()
    assert described["$defs"]["result"]["properties"]["status"]["enum"] == list(Status)


def test_a_run_reads_back_as_it_was(tmp_path):
    write_all_reports(hostile_run(), tmp_path)
    assert read(tmp_path) == hostile_run()
    assert {file.name for file in tmp_path.iterdir()} == REPORT_FILE_HEADER_PATTERNS.keys()
    write_all_reports(Run(), tmp_path)  # our own files are ours to replace, whatever they hold
    write_all_reports(Run(), tmp_path)


def test_infinity_is_not_written_as_a_number(tmp_path):
    written(tmp_path, result("fail", findings=[finding(actual=[float("inf"), float("nan")])]))
    assert read(tmp_path).results[0].findings[0].actual == ["inf", "nan"]


def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    written(tmp_path, result("pass"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        written(tmp_path, result("fail"))
    assert [file.name for file in tmp_path.iterdir()] == ["results.json"]
    assert read(tmp_path).results == [result("pass")]


def test_a_partial_run_says_so_in_every_view(tmp_path):
    write_all_reports(Run([result("pass")]), tmp_path)
    written(tmp_path, result("pass"), partial=True)
    assert not (tmp_path / "junit.xml").exists()  # the green one of the run before
    assert main(["report", str(tmp_path), "--out", str(tmp_path)]) == 0
    assert read(tmp_path).partial
    for name in ("report.html", "summary.md", "junit.xml"):
        assert "cut short" in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", REPORT_FILE_HEADER_PATTERNS)
def test_a_file_of_someone_elses_is_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"accuracy": 0.9}')
    with pytest.raises(UsageError, match=name):
        write_all_reports(Run([result("pass")]), tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"accuracy": 0.9}']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b'{"format": 1, "results": [{"mod', "damaged"),
        (b"\xff\x00\xfe", "damaged"),
        (b"[" * 100_000, "nesting"),
        (b"[]", "not a valid results file"),
        (b'{"format": 1, "results": [{"model": "m"}]}', "$.results[0]"),
        (b'{"format": 2, "cells": []}', "upgrade"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path, capsys):
    good, bad = written(tmp_path, result("pass")), tmp_path / "bad.json"
    bad.write_bytes(content)
    for command in (["report", good, str(bad), "--out", str(tmp_path / "out")], ["diff", good, str(bad)]):
        assert main(command) == 2
        error = capsys.readouterr().err
        assert str(bad) in error and message in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_only_the_promised_keys_and_some_later_ones_is_read(encoding, tmp_path):
    found = {"summary": "é", "input": 1, "expected": 2, "actual": 3, "repro": None, "later": 0}
    cell = {"model": "m", "runtime": "r", "runtime_version": "1", "property": "p", "status": "known"}
    cell |= {"cases": 1, "seconds": 0, "findings": [found], "later": 0}
    text = json.dumps({"format": 1, "results": [cell], "later": 0}, ensure_ascii=False)
    (tmp_path / "results.json").write_text(text, encoding=encoding)
    [found] = read(tmp_path).results[0].findings
    assert found == Finding("é", 1, 2, 3, status=Status.KNOWN, severity=found.severity)
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "out")]) == 0


def test_report_merges_jobs_with_their_bundles(tmp_path):
    jobs, out = tmp_path / "jobs", tmp_path / "jobs" / "all"
    for name in ("repro/x/repro.py", "repro/x/made/tokenizer.json", "repro/x.zip", "../secret/repro.py"):
        (jobs / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (jobs / "a" / name).write_text(name)
    findings = [finding(input=path, repro=path) for path in ("repro/x", "../secret", str(jobs / "secret"))]
    written(jobs / "a", result("fail", findings=findings), result("missing", runtime="s", version=None))
    written(jobs / "b", result("pass"), result("pass", runtime="s"), result("pass", version="2"))
    for _ in range(2):  # the second time, its own output lies among the jobs
        assert main(["report", str(jobs), "--out", str(out)]) == 0
        results = read(out).results
        cells = [(each.runtime, each.runtime_version, each.status, each.cases) for each in results]
        assert cells == [("r", "1", "fail", 2), ("s", "1", "pass", 1), ("r", "2", "pass", 1)]
    assert [each.repro for each in results[0].findings] == ["repro/x", None, None]
    copied = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert copied == {*REPORT_FILE_HEADER_PATTERNS, "repro/x/repro.py", "repro/x.zip"}


@pytest.mark.parametrize(
    ("job", "flags", "status"),
    [
        (Run([result("known"), result("warn", property="q")]), [], 0),
        (Run([result("fail")], partial=True), [], 1),
        (Run([result("known", stale=["mended"])]), [], 1),
        (Run([result("pass"), result("error", property="q")]), [], 2),
        (Run([result("pass")], partial=True), [], 2),
        (Run([result("missing")]), [], 2),
        (Run([]), [], 2),
        (Run([result("pass")]), ["--expect=3"], 2),
    ],
)
def test_one_job_can_turn_a_checked_report_red(job, flags, status, tmp_path):
    save_results_json(job, tmp_path / "a")
    command = [
        "report",
        str(tmp_path / "a"),
        written(tmp_path / "b", result("pass")),
        f"--out={tmp_path}/out",
    ]
    assert main([*command, *flags]) == 0
    assert main([*command, *flags, "--check"]) == status


MENDED = finding(Status.KNOWN, known={"id": "mended", "reason": "", "upstream": None})


@pytest.mark.parametrize(
    ("old", "new", "sections"),
    [
        ([result("pass")], [result("fail", version="2")], ["Newly failing"]),
        ([result("pass")], [result("known")], ["Newly failing"]),
        ([result("known")], [result("fail")], ["Newly failing"]),
        ([], [result("fail")], ["Newly failing"]),
        ([result("fail")], [result("fail", findings=[finding(), finding(kind="crash")])], ["Newly failing"]),
        ([result("fail")], [result("fail", findings=[finding(input="another seed's")])], []),
        ([result("fail")], [result("known")], []),
        ([], [result("known")], []),
        ([result("fail")], [result("pass")], ["Fixed"]),
        ([result("known", findings=[MENDED])], [result("known", stale=["mended"])], ["Fixed"]),
        ([result("fail")], [result("missing", version=None)], ["No longer judged"]),
        ([result("pass")], [result("unsupported")], ["No longer judged"]),
        ([result("pass"), result("fail", version="2")], [result("fail", version="2")], ["No longer judged"]),
        ([result("fail"), result("pass", version="2")], [result("pass", version="3"), result("fail")], []),
    ],
)
def test_diff(old, new, sections, tmp_path, capsys):
    status = main(["diff", written(tmp_path / "old", *old), written(tmp_path / "new", *new)])
    assert [line[:-1] for line in capsys.readouterr().out.splitlines() if line.endswith(":")] == sections
    assert status == (sections not in ([], ["Fixed"]))


def test_hostile_text_stays_text_on_a_terminal(tmp_path, capsys):
    save_results_json(hostile_run(), tmp_path / "new")
    main(["diff", written(tmp_path / "old"), str(tmp_path / "new")])
    for text in (
        capsys.readouterr().out,
        terminal.render_terminal_report(hostile_run(), tmp_path, "", colour=False),
    ):
        assert "</script>" in text and not acts_on_a_terminal(text)


def test_hostile_text_stays_text_in_markdown():
    text = markdown.render_markdown(hostile_run())
    assert not acts_on_a_terminal(text)
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    parts = [part for block in blocks for part in block.children or []]
    assert {part.type for part in parts} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not any("script" in part.content or "@" in part.content for part in parts if part.type == "text")
    assert any(escape_unprintable(HOSTILE).replace("\n", "\\n") in part.content for part in parts)
    assert sum(block.type == "th_open" for block in blocks) == 5 + 3  # the comparison, and the matrix


def test_markdown_stays_within_the_size_of_a_job_summary():
    many = [
        result(
            "known",
            model=f"tiny:{n}",
            findings=[
                finding(Status.KNOWN, summary="x" * 999, known={"id": f"entry-{n}", "reason": "x" * 999})
            ],
        )
        for n in range(999)
    ]
    text = markdown.render_markdown(Run([*many, result("fail", findings=[finding(summary="the news")])]))
    assert len(text.encode()) < 1 << 20 and "the news" in text and "too long" in text


def test_hostile_text_stays_text_in_junit():
    root = ElementTree.fromstring(render_junit_xml(hostile_run()))
    assert root.find(".//failure").get("message").startswith(escape_unprintable(HOSTILE))
    assert not root.findall(".//img")


def test_junit_counts_and_is_never_green_on_nothing():
    root = ElementTree.fromstring(
        render_junit_xml(Run([result(status, property=status) for status in Status]))
    )
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["8", "1", "1", "3"]
    assert ElementTree.fromstring(render_junit_xml(Run([result("unsupported")]))).get("errors") == "1"
