"""Repro bundles of a deliberately broken runtime, run with the bug, without it, and with bad arguments."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import support
from fakes import fickle
from report_support import HOSTILE, acts_on_a_terminal

from llm_conformance.adapters.errors import Raised
from llm_conformance.fixtures.twins.tokenizer import VOCAB_SIZE, write_tokenizer
from llm_conformance.harness.options import Options
from llm_conformance.harness.repro import bundle
from llm_conformance.harness.repro.stored import read_case
from llm_conformance.harness.repro.trial_run import ScriptRun
from llm_conformance.harness.run.replay import ReplayVerdict, replay

OUTPUT_BY_BUG = {
    "wrong": f"expected: {VOCAB_SIZE}\nactual:   {HOSTILE!a}",
    "raises": "KeyError: ",
    "panics": "Panic: ",
    "crashes": "the process ended with status -9",
    "exits": "the process ended with status 2",
    "hangs": "Timeout",
    "unloadable": "ValueError: cannot load",
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "my 'private' model"
    folder.mkdir()
    write_tokenizer(folder)
    content = json.loads((folder / "tokenizer.json").read_text())
    content["added_tokens"].append(content["added_tokens"][0] | {"id": VOCAB_SIZE, "content": HOSTILE})
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def find_bug(model, tmp_path, monkeypatch):
    def find_bug(bug):
        monkeypatch.setenv("FICKLE", bug)
        property = "roundtrip.text" if bug == "unloadable" else "special.ids"
        with support.session("fickle", out=tmp_path / "out", timeout=2 if bug == "hangs" else 60) as session:
            [finding] = support.judge(session, model, "fickle", property).findings
        return finding, tmp_path / "out" / str(finding.repro)

    return find_bug


def run_repro(folder, *arguments, bug):
    environ = {name: value for name, value in os.environ.items() if name != "UV"} | {"FICKLE": bug}
    done = subprocess.run(
        [sys.executable, "-S", folder / "repro.py", *arguments],  # -S: without any installed package
        env=environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def exception_of(finding):
    if finding.kind in Raised.CRASH_AND_HANG_TYPES:
        return Raised(finding.kind, "")
    return Raised(*finding.actual.split(": ", 1)) if finding.kind.startswith("raises") else None


def replay_verdict(folder):
    return replay(read_case(folder), "fickle", Options(), {"fickle": fickle}).verdict


@pytest.mark.parametrize("bug", OUTPUT_BY_BUG)
def test_script_and_replay_distinguish_broken_from_fixed(bug, find_bug, model, tmp_path, monkeypatch):
    finding, folder = find_bug(bug)
    assert finding.reproduced, finding.repro_note
    assert finding.repro_arguments == [str(model)]
    evidence = (folder / "evidence.txt").read_text()
    assert "repro.py was then run once, showed it too" in evidence
    assert evidence.splitlines()[0].split() == ["severity", finding.severity]

    moved = shutil.move(folder, tmp_path / "elsewhere")
    status, output = run_repro(moved, model, bug=bug)
    assert status == 1 and OUTPUT_BY_BUG[bug] in output
    raised = exception_of(finding)
    assert ScriptRun(status, output).reproduces(raised)
    assert not acts_on_a_terminal(output)
    assert run_repro(moved, model, bug="")[0] == 0
    assert not ScriptRun(*run_repro(moved, tmp_path / "no such model", bug=bug)).reproduces(raised)
    status, output = run_repro(moved, bug=bug)
    assert status == 2 and output.startswith("usage: python repro.py MODEL_FOLDER")

    assert replay_verdict(moved) is ReplayVerdict.FAILING
    monkeypatch.setenv("FICKLE", "")
    assert replay_verdict(moved) is ReplayVerdict.FIXED
    shutil.rmtree(model)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert replay_verdict(moved) is ReplayVerdict.COULD_NOT_RUN


def test_a_different_failure_does_not_count_as_reproduced(find_bug, model):
    finding, folder = find_bug("raises")
    raised = exception_of(finding)
    for other in ("panics", "unloadable"):
        outcome = ScriptRun(*run_repro(folder, model, bug=other))
        assert outcome.status == 1 and "Traceback" in outcome.output
        assert not outcome.reproduces(raised) and not outcome.reproduces(None)


@pytest.mark.parametrize("bug", ["wrong", "unloadable"])
def test_bundle_contains_neither_the_model_nor_its_path(bug, find_bug, model):
    _, folder = find_bug(bug)
    with zipfile.ZipFile(f"{folder}.zip") as archive:
        zipped = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert zipped == {file.name: file.read_bytes() for file in folder.iterdir()}
    assert zipped.keys() == {"repro.py", "case.json", "evidence.txt"}
    assert read_case(folder.with_name(f"{folder.name}.zip")) == read_case(folder)
    for name in ("repro.py", "evidence.txt"):
        assert "private" not in zipped[name].decode()
        assert not acts_on_a_terminal(zipped[name].decode())
    header = zipped["repro.py"].decode("ascii").split("# ///")[1].removeprefix(" script")
    assert tomllib.loads(header.replace("# ", ""))["dependencies"] == []


def test_script_builds_its_model_again_from_the_given_folder(find_bug, model, monkeypatch):
    monkeypatch.setenv("FICKLE_BUILT", "made")
    finding, folder = find_bug("wrong")
    assert finding.reproduced
    assert {file.name for file in folder.iterdir()} == {
        "repro.py",
        "make_model.py",
        "case.json",
        "evidence.txt",
    }
    assert run_repro(folder, model, bug="")[0] == 0
    file = model / "tokenizer.json"
    file.write_text(file.read_text().replace(f'"id": {VOCAB_SIZE}', '"id": 7777'))
    status, output = run_repro(folder, model, bug="")
    assert status == 1 and "7777" in output


def test_small_generated_files_are_included_in_the_bundle(find_bug, model, monkeypatch):
    monkeypatch.setenv("FICKLE_BUILT", "bundled")
    _, folder = find_bug("wrong")
    shutil.rmtree(model)
    assert run_repro(folder, bug="wrong")[0] == 1


def test_a_script_that_does_not_reproduce_is_flagged(find_bug):
    finding, folder = find_bug("once")
    assert finding.reproduced is False and "exited 0" in finding.repro_note
    assert "NO: repro.py was run once and exited 0" in (folder / "evidence.txt").read_text()


def test_a_finding_is_kept_if_its_bundle_cannot_be_written(find_bug, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / bundle.BUNDLES_FOLDER).write_text("someone's file")
    finding, _ = find_bug("wrong")
    assert finding.repro is None and "No repro script could be written" in finding.repro_note
    assert (tmp_path / "out" / bundle.BUNDLES_FOLDER).read_text() == "someone's file"


def test_replay_command_on_a_real_runtime(find_bug, model, tmp_path):
    _, folder = find_bug("wrong")
    moved = model.rename(tmp_path / "moved")
    done = support.command("replay", folder, "--runtime=tokenizers", env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 2 and "--model" in done.stdout
    done = support.command("replay", folder, "--runtime=tokenizers", "--model", moved)
    assert done.returncode == 0 and done.stdout.startswith("fixed: special.ids on tokenizers")
    assert not acts_on_a_terminal(done.stdout)


def test_an_exception_that_needs_no_vocabulary_gets_a_script_without_one(tmp_path):
    with support.session(out=tmp_path) as session:
        [finding] = support.judge(session, "llama32", "tiktoken", "roundtrip.long_runs").findings
    folder = tmp_path / finding.repro
    assert "llama-models" not in (folder / "repro.py").read_text()
    assert read_case(folder).expected == finding.expected
    done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)
    assert (done.returncode, "PanicException" in done.stderr) == (1, True), done.stderr
