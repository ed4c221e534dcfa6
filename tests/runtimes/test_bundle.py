"""Bundles of a runtime that is broken on purpose: their scripts are run broken, mended and misused."""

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
from llm_conformance.harness.repro.trial_run import Outcome
from llm_conformance.harness.run.replay import Verdict, replay

FLAWS = {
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
def find(model, tmp_path, monkeypatch):
    def find(flaw):
        monkeypatch.setenv("FICKLE", flaw)
        property = "roundtrip.text" if flaw == "unloadable" else "special.ids"
        with support.session("fickle", out=tmp_path / "out", timeout=2 if flaw == "hangs" else 60) as session:
            [finding] = support.judge(session, model, "fickle", property).findings
        return finding, tmp_path / "out" / str(finding.repro)

    return find


def run(folder, *arguments, flaw):
    environ = {name: value for name, value in os.environ.items() if name != "UV"} | {"FICKLE": flaw}
    done = subprocess.run(
        [sys.executable, "-S", folder / "repro.py", *arguments],  # -S: without any installed package
        env=environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def raised_in(finding):
    if finding.kind in Raised.FATAL:
        return Raised(finding.kind, "")
    return Raised(*finding.actual.split(": ", 1)) if finding.kind.startswith("raises") else None


def replayed(folder):
    return replay(read_case(folder), "fickle", Options(), {"fickle": fickle}).verdict


@pytest.mark.parametrize("flaw", FLAWS)
def test_script_and_replay_tell_broken_from_mended(flaw, find, model, tmp_path, monkeypatch):
    finding, folder = find(flaw)
    assert finding.reproduced, finding.repro_note
    assert finding.repro_arguments == [str(model)]
    assert "yes: repro.py was run once" in (folder / "evidence.txt").read_text()

    moved = shutil.move(folder, tmp_path / "elsewhere")
    status, output = run(moved, model, flaw=flaw)
    assert status == 1 and FLAWS[flaw] in output
    raised = raised_in(finding)
    assert Outcome(status, output).shows(raised)
    assert not acts_on_a_terminal(output)
    assert run(moved, model, flaw="")[0] == 0
    assert not Outcome(*run(moved, tmp_path / "no such model", flaw=flaw)).shows(raised)
    status, output = run(moved, flaw=flaw)
    assert status == 2 and output.startswith("usage: python repro.py MODEL_FOLDER")

    assert replayed(moved) is Verdict.FAILING
    monkeypatch.setenv("FICKLE", "")
    assert replayed(moved) is Verdict.FIXED
    shutil.rmtree(model)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert replayed(moved) is Verdict.COULD_NOT_RUN


def test_another_failure_is_not_taken_for_the_bug(find, model):
    finding, folder = find("raises")
    raised = raised_in(finding)
    for other in ("panics", "unloadable"):
        outcome = Outcome(*run(folder, model, flaw=other))
        assert outcome.status == 1 and "Traceback" in outcome.output
        assert not outcome.shows(raised) and not outcome.shows(None)


@pytest.mark.parametrize("flaw", ["wrong", "unloadable"])
def test_bundle_holds_neither_the_model_nor_its_path(flaw, find, model):
    _, folder = find(flaw)
    with zipfile.ZipFile(f"{folder}.zip") as archive:
        zipped = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert zipped == {file.name: file.read_bytes() for file in folder.iterdir()}
    assert zipped.keys() == {"repro.py", "case.json", "evidence.txt"}
    assert read_case(folder.with_name(f"{folder.name}.zip")) == read_case(folder)
    for name in ("repro.py", "evidence.txt"):
        assert "private" not in zipped[name].decode()
        assert not acts_on_a_terminal(zipped[name].decode())
    header = zipped["repro.py"].decode("ascii").split("# ///")[1].removeprefix(" script")
    assert tomllib.loads(header.replace("# ", "")).keys() == {"requires-python", "dependencies"}


def test_script_builds_its_model_again_from_the_given_folder(find, model, monkeypatch):
    monkeypatch.setenv("FICKLE_BUILT", "made")
    finding, folder = find("wrong")
    assert finding.reproduced
    assert {file.name for file in folder.iterdir()} == {
        "repro.py",
        "make_model.py",
        "case.json",
        "evidence.txt",
    }
    assert run(folder, model, flaw="")[0] == 0
    file = model / "tokenizer.json"
    file.write_text(file.read_text().replace(f'"id": {VOCAB_SIZE}', '"id": 7777'))
    status, output = run(folder, model, flaw="")
    assert status == 1 and "7777" in output


def test_small_files_of_ours_ride_along(find, model, monkeypatch):
    monkeypatch.setenv("FICKLE_BUILT", "riding")
    _, folder = find("wrong")
    shutil.rmtree(model)
    assert run(folder, flaw="wrong")[0] == 1


def test_a_script_that_does_not_reproduce_is_said_not_to(find):
    finding, folder = find("once")
    assert finding.reproduced is False and "exited 0" in finding.repro_note
    assert "NO: repro.py was run once and exited 0" in (folder / "evidence.txt").read_text()


def test_a_finding_outlives_a_bundle_that_cannot_be_written(find, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / bundle.FOLDER).write_text("someone's file")
    finding, _ = find("wrong")
    assert finding.repro is None and "There is no bundle" in finding.repro_note
    assert (tmp_path / "out" / bundle.FOLDER).read_text() == "someone's file"


def test_replay_command_on_a_real_runtime(find, model, tmp_path):
    _, folder = find("wrong")
    moved = model.rename(tmp_path / "moved")
    done = support.command("replay", folder, "--runtime=tokenizers", env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 2 and "--model" in done.stdout
    done = support.command("replay", folder, "--runtime=tokenizers", "--model", moved)
    assert done.returncode == 0 and done.stdout.startswith("fixed: special.ids on tokenizers")
    assert not acts_on_a_terminal(done.stdout)
