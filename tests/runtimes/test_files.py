"""The files runtime reports each kind of damage, and nothing on a healthy model."""

import dataclasses
import subprocess
import sys

import pytest
import support
from folders.faults import TOKENIZER_FAULTS
from folders.gguf_faults import CONVERSION_FAULTS, GGUF_FAULTS
from folders.variants import VARIANTS
from folders.weight_faults import WEIGHT_FAULTS
from folders.writer import Folder

from llm_conformance.harness.rules import properties
from llm_conformance.harness.run import session as session_module

FOLDER_FAULTS = TOKENIZER_FAULTS | WEIGHT_FAULTS
PROPERTIES = [
    id
    for id, rules in properties().items()
    if any(rule.files for rule in rules) and not id.startswith("base.")
]
OPTIONAL = {"chat.mask", "tools.prompt"}  # they need a template with generation blocks, or with tools


@pytest.fixture
def no_bundles(monkeypatch):
    """A bundle's script is tried out, which takes longer than the finding."""
    monkeypatch.setattr(session_module, "write_bundle", lambda case, out: None)


def judge(session, path, properties=PROPERTIES, gguf=None):
    session.options = dataclasses.replace(session.options, gguf=gguf)
    return [support.judge(session, path, "files", property) for property in properties]


def complaints(results):
    return [(r.property, r.reason, r.findings) for r in results if r.status not in ("pass", "unsupported")]


def assert_reported(session, path, fault, gguf=None):
    property, status, words, _ = fault
    [result] = judge(session, path, [property], gguf)
    summaries = [finding.summary for finding in result.findings]
    assert result.status == status, (result.reason, summaries)
    assert any(words in summary for summary in summaries), summaries
    return result


@pytest.mark.parametrize("name", VARIANTS)
def test_healthy_folder(session, model, name):
    VARIANTS[name](model)
    results = judge(session, model.path)
    assert complaints(results) == []
    assert {r.property for r in results if r.status != "pass"} <= {"chat.agrees", *OPTIONAL}


@pytest.mark.parametrize("split", [0, 2])
def test_healthy_gguf(session, model, tmp_path, split):
    model.convert(tmp_path / "model.gguf", split=split)
    file = max(tmp_path.glob("*.gguf"))  # any part names a split model
    alone, held = judge(session, file), judge(session, model.path, gguf=file)
    assert complaints(alone + held) == []
    assert {r.property for r in alone if r.status != "pass"} == {"chat.agrees", "roundtrip.text", *OPTIONAL}
    assert {r.property for r in held if r.status != "pass"} == OPTIONAL


@pytest.mark.parametrize("name", FOLDER_FAULTS)
def test_folder_fault(session, model, no_bundles, name):
    FOLDER_FAULTS[name][3](model)
    assert_reported(session, model.path, FOLDER_FAULTS[name])
    assert [r.reason for r in judge(session, model.path) if r.status == "error"] == []


@pytest.mark.parametrize("name", GGUF_FAULTS)
def test_gguf_fault(session, model, tmp_path, no_bundles, name):
    file = model.convert(tmp_path / "model.gguf", **GGUF_FAULTS[name][3])
    assert_reported(session, file, GGUF_FAULTS[name])


@pytest.mark.parametrize("name", CONVERSION_FAULTS)
def test_conversion_fault(session, model, tmp_path, no_bundles, name):
    file = model.convert(tmp_path / "model.gguf", **CONVERSION_FAULTS[name][3])
    assert_reported(session, model.path, CONVERSION_FAULTS[name], gguf=file)


@pytest.mark.parametrize(
    "name", ["turn end does not stop", "pad is text", "untrained header", "no head", "two templates"]
)
def test_repro_fails_until_the_files_are_mended(session, model, tmp_path, name):
    FOLDER_FAULTS[name][3](model)
    [finding] = assert_reported(session, model.path, FOLDER_FAULTS[name]).findings
    script = session.options.out / finding.repro / "repro.py"
    for folder, status in [(model, 1), (Folder(tmp_path / "mended"), 0)]:
        run = subprocess.run([sys.executable, script, folder.path], capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (status, "")
