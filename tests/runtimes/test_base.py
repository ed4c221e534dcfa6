"""`--base` reports accidental differences as findings, and intended ones as notes."""

import dataclasses
import subprocess
import sys

import pytest
import support
from folders.base_faults import BASE_CONVERSION_FAULTS, BASE_FAULTS, INTENDED_CHANGES, make_turn_row_untrained
from folders.writer import Folder

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.harness.repro.stored import read_case
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.harness.run import session as session_module

PROPERTIES = select_property_ids(["base"])


@pytest.fixture
def base(session, tmp_path):
    folder, before = Folder(tmp_path / "base").before_tuning(), session.options
    session.options = dataclasses.replace(before, base=str(folder.path), gguf=None)
    yield folder
    session.options = before


@pytest.fixture
def no_bundles(monkeypatch):
    monkeypatch.setattr(session_module, "write_bundle", lambda case, out: None)


def judge(session, path):
    return {id: support.judge(session, path, "files", id) for id in PROPERTIES}


def unexpected_results(results):
    return [
        (result.property, result.reason, result.findings)
        for result in results.values()
        if result.status not in ("pass", "unsupported")
    ]


def assert_reported(results, property, status, phrase):
    summaries = [finding.summary for finding in results[property].findings]
    assert results[property].status == status, (results[property].reason, summaries)
    assert any(phrase in summary for summary in summaries), summaries
    assert [result.reason for result in results.values() if result.status == "error"] == []


def test_plain_fine_tune_passes_every_base_property(session, model, base):
    assert [result.status for result in judge(session, model.path).values()] == ["pass"] * 5


@pytest.mark.parametrize("name", BASE_FAULTS)
def test_accidental_difference_is_reported(session, model, base, no_bundles, name):
    *expected, damage = BASE_FAULTS[name]
    damage(model, base)
    assert_reported(judge(session, model.path), *expected)


@pytest.mark.parametrize("name", INTENDED_CHANGES)
def test_intended_change_passes_with_a_note(session, model, base, name):
    phrase, change = INTENDED_CHANGES[name]
    change(model, base)
    results = judge(session, model.path)
    assert unexpected_results(results) == []
    assert results["base.weights"].status == "pass"
    assert phrase in " ".join(note for result in results.values() for note in result.notes)


def test_correct_gguf_passes_every_base_property(session, model, base, tmp_path):
    base.store({name: None for name in base.tensors if ".layers." in name and "q_proj" not in name})
    base.store({"model.norm.weight": None})
    results = judge(session, model.convert(tmp_path / "model.gguf"))
    assert unexpected_results(results) == []
    assert {result.status for result in results.values()} == {"pass"}


@pytest.mark.parametrize("name", BASE_CONVERSION_FAULTS)
def test_conversion_fault_is_reported(session, model, base, tmp_path, no_bundles, name):
    *expected, values = BASE_CONVERSION_FAULTS[name]
    assert_reported(judge(session, model.convert(tmp_path / "model.gguf", values)), *expected)


def test_untrained_row_is_found_in_a_gguf(session, model, base, tmp_path, no_bundles):
    make_turn_row_untrained(model, base)
    results = judge(session, model.convert(tmp_path / "model.gguf"))
    assert_reported(results, "base.weights", "fail", "fine-tuning left it unchanged")


@pytest.mark.parametrize(
    "name",
    ["split_step_lost", "eos_no_longer_ends_turns", "line_break_lost", "theta_lost", "row_left_untrained"],
)
def test_repro_fails_until_the_model_is_fixed(session, model, base, tmp_path, name):
    property, *_, damage = BASE_FAULTS[name]
    damage(model, base)
    finding = support.judge(session, model.path, "files", property).findings[0]
    script, healthy = session.options.out / finding.repro / "repro.py", Folder(tmp_path / "healthy")
    assert ("BASE_FOLDER" in script.read_text()) == (str(base.path) in finding.repro_arguments)
    for folder, status in [(model, 1), (healthy, 0)]:
        arguments = [
            folder.path if argument == str(model.path) else argument for argument in finding.repro_arguments
        ]
        run = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (status, "")


def test_a_case_is_replayed_against_its_base(model, tmp_path):
    base, out = Folder(tmp_path / "base"), tmp_path / "out"
    model.set("config.json", rope_theta=1e4)
    flags = ["--runtime", "files", "--property", "base.config", "--out", out]
    assert support.command("check", model.path, "--base", base.path, *flags).returncode == 1
    [case] = out.glob("repro/*/case.json")
    assert read_case(case).base == str(base.path)
    assert "still failing" in support.command("replay", case).stdout
    model.set("config.json", rope_theta=5e5)
    assert "fixed" in support.command("replay", case).stdout


def test_missing_base_is_named_in_the_error(model, tmp_path):
    process = support.command(
        "check", model.path, "--base", "./nowhere", "--runtime", "files", "--out", tmp_path / "out"
    )
    assert process.returncode == 2
    assert "--base: There is no file or folder ./nowhere" in process.stdout


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("adapter_config.json", '{"base_model_name_or_path": "org/base"}'),
        ("README.md", "---\nlicense: mit\nbase_model: org/base\n---\n"),
        ("README.md", "\ufeff---\r\nbase_model:\r\n- 'org/base'\r\n---\r\n"),
        ("config.json", '{"_name_or_path": "org/base"}'),
    ],
)
def test_base_declared_in_the_files_is_suggested(model, file, content):
    assert resolve_model_argument(str(model.path)).notes == ()
    model.write(file, content)
    assert "--base org/base" in resolve_model_argument(str(model.path)).notes[-1]
