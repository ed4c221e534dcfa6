"""Code and files that users wrote or stored with an earlier release still work.

The files in format_1/ are never edited. Release 79ac62f wrote those in run/, and shipped
sentencepiece-adapter/. Release b560c57 wrote those in b560c57-run/, for the model that `released_model`
writes.
"""

import importlib
import json
import subprocess
from dataclasses import asdict

import pytest
from fakes.models import write_model
from support import ROOT, TESTS, command, with_fake_runtime

from llm_conformance.harness.ledger import read_ledger
from llm_conformance.reports.merge import read_result_files

FORMAT_1 = TESTS / "format_1"
RELEASE = "79ac62f"
DOCUMENTED_NAMES = {
    "adapters.protocol": "Adapter Context Limit Load Unsupported operation provides",
    "fixtures.assets": "Asset",
    "fixtures.model": "Model",
    "fixtures.tokenizer_files": "sentencepiece_file",
    "harness.api": "Check Generated Given Loaded Pipeline Runtime Sequences Sweep cut rule",
    "harness.cli": "main",
    "harness.plugin": "pytest_addoption",
}


@pytest.mark.parametrize("module", DOCUMENTED_NAMES)
def test_a_documented_name_imports(module):
    assert (
        set(DOCUMENTED_NAMES[module].split())
        <= vars(importlib.import_module(f"llm_conformance.{module}")).keys()
    )


def contains_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and contains_all_of(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains_all_of, new, old))
    return new == old


@pytest.mark.parametrize("name", ["results.json", "run/results.json", "b560c57-run/results.json"])
def test_stored_results_can_be_read_and_reported(name, tmp_path):
    [run] = read_result_files([FORMAT_1 / name]).values()
    assert contains_all_of({"format": 1, **asdict(run)}, json.loads((FORMAT_1 / name).read_bytes()))
    assert command("report", FORMAT_1 / name, "--out", tmp_path).returncode == 0


@pytest.mark.parametrize("case", sorted(FORMAT_1.rglob("*case.json")), ids=lambda case: case.name)
def test_a_stored_case_replays(case):
    done = command("replay", case)
    if "is not installed" in done.stdout:
        pytest.skip(done.stdout)
    assert (done.returncode, "still failing" in done.stdout) == (1, True), done.stdout + done.stderr


def released_model(folder, *further_faults):
    return write_model(
        folder / "model", "eats tabs", "undecodable id", "second id", *further_faults, pad_token="!"
    )


def test_a_stored_case_about_model_files_replays(tmp_path):
    released_model(tmp_path)
    done = command("replay", FORMAT_1 / "b560c57-run/files-pad.no_collision.json", cwd=tmp_path)
    assert (done.returncode, "still failing" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize(("further_faults", "status"), [([], 0), (["cleans up"], 1)])
def test_a_run_of_release_b560c57_works_as_a_baseline(tmp_path, further_faults, status):
    properties = ["roundtrip.text", "roundtrip.every_id", "special.ids", "pad.no_collision"]
    done = command(
        *("check", released_model(tmp_path, *further_faults), "--runtime=fake", "--runtime=files"),
        *(f"--property={property}" for property in properties),
        *("--effort=quick", "--seed=7", "-j1", "--baseline", FORMAT_1 / "b560c57-run"),
        cwd=tmp_path,
        env=with_fake_runtime(tmp_path),
    )
    assert done.returncode == status, done.stdout + done.stderr


def test_a_run_of_release_79ac62f_works_as_a_baseline(tmp_path):
    flags = ["--runtime=torchtune", "--property=pad.no_collision", "--effort=quick", "--no-known"]
    done = command("check", "llama32", *flags, "--baseline", FORMAT_1 / "run", cwd=tmp_path)
    if "is not installed" in done.stdout:
        pytest.skip(done.stdout)
    assert (done.returncode, "in the baseline" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_stored_ledger_can_be_read():
    assert [entry.id for entry in read_ledger([FORMAT_1 / "known.toml"])] == list(map(str, range(11)))


@pytest.mark.parametrize("name", ["batches", "caches", "generation", "past", "tokenizers"])
def test_the_released_built_in_ledger_can_be_read(name, tmp_path):
    git_show = subprocess.run(
        ["git", "show", f"{RELEASE}:harness/known/{name}.toml"], cwd=ROOT, capture_output=True
    )
    if git_show.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    (tmp_path / "known.toml").write_bytes(git_show.stdout)
    warnings = []
    entries = read_ledger([tmp_path / "known.toml"], warn=warnings.append)
    assert (len(entries), warnings) == (git_show.stdout.count(b"[[known]]"), [])
