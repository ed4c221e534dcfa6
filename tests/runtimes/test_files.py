"""The files runtime reports each kind of damage, and nothing on a healthy model."""

import dataclasses
import subprocess
import sys

import pytest
import support
from folders.faults import TOKENIZER_FAULTS
from folders.gguf_faults import CONVERSION_FAULTS, GGUF_FAULTS
from folders.template_faults import TEMPLATE_FAULTS
from folders.variants import HEALTHY_VARIANTS
from folders.weight_faults import WEIGHT_FAULTS
from folders.writer import Folder

from llm_conformance.harness.rules import properties
from llm_conformance.harness.run import session as session_module

FOLDER_FAULTS = TOKENIZER_FAULTS | TEMPLATE_FAULTS | WEIGHT_FAULTS
PROPERTIES = [
    id
    for id, rules in properties().items()
    if any(rule.files for rule in rules) and not id.startswith("base.")
]
INAPPLICABLE_PROPERTIES = {"chat.mask", "tools.prompt"}  # the template has no generation blocks and no tools


@pytest.fixture
def no_bundles(monkeypatch):
    """Writing a bundle runs its repro script, which takes longer than finding the fault."""
    monkeypatch.setattr(session_module, "write_bundle", lambda case, out: None)


def judge(session, path, properties=PROPERTIES, gguf=None):
    session.options = dataclasses.replace(session.options, gguf=gguf)
    return [support.judge(session, path, "files", property) for property in properties]


def unexpected_results(results):
    return [
        (result.property, result.reason, result.findings)
        for result in results
        if result.status not in ("pass", "unsupported")
    ]


def assert_reported(session, path, fault, gguf=None):
    property, status, phrase, _ = fault
    [result] = judge(session, path, [property], gguf)
    summaries = [finding.summary for finding in result.findings]
    assert result.status == status, (result.reason, summaries)
    assert any(phrase in summary for summary in summaries), summaries
    return result


@pytest.mark.parametrize("name", HEALTHY_VARIANTS)
def test_healthy_folder(session, model, name):
    HEALTHY_VARIANTS[name](model)
    results = judge(session, model.path)
    assert unexpected_results(results) == []
    assert {result.property for result in results if result.status != "pass"} <= {
        "chat.agrees",
        "source.weights",
        *INAPPLICABLE_PROPERTIES,
    }


@pytest.mark.parametrize("split", [0, 2])
def test_healthy_gguf(session, model, tmp_path, split):
    model.convert(tmp_path / "model.gguf", split=split)
    file = max(tmp_path.glob("*.gguf"))  # a split GGUF can be given by any of its parts
    alone, with_source = judge(session, file), judge(session, model.path, gguf=file)
    assert unexpected_results(alone + with_source) == []
    assert {result.property for result in alone if result.status != "pass"} == {
        "chat.agrees",
        "roundtrip.text",
        "source.weights",
        *INAPPLICABLE_PROPERTIES,
    }
    assert {result.property for result in with_source if result.status != "pass"} == INAPPLICABLE_PROPERTIES


@pytest.mark.parametrize("name", FOLDER_FAULTS)
def test_folder_fault(session, model, no_bundles, name):
    FOLDER_FAULTS[name][3](model)
    assert_reported(session, model.path, FOLDER_FAULTS[name])
    assert [result.reason for result in judge(session, model.path) if result.status == "error"] == []


@pytest.mark.parametrize("name", GGUF_FAULTS)
def test_gguf_fault(session, model, tmp_path, no_bundles, name):
    file = model.convert(tmp_path / "model.gguf", **GGUF_FAULTS[name][3])
    assert_reported(session, file, GGUF_FAULTS[name])


@pytest.mark.parametrize("name", CONVERSION_FAULTS)
def test_conversion_fault(session, model, tmp_path, no_bundles, name):
    file = model.convert(tmp_path / "model.gguf", **CONVERSION_FAULTS[name][3])
    assert_reported(session, model.path, CONVERSION_FAULTS[name], gguf=file)


@pytest.mark.parametrize(
    "name", ["turn end does not stop", "pad is text", "untrained header token", "no head", "two templates"]
)
def test_repro_fails_until_the_files_are_fixed(session, model, tmp_path, name):
    FOLDER_FAULTS[name][3](model)
    [finding] = assert_reported(session, model.path, FOLDER_FAULTS[name]).findings
    script = session.options.out / finding.repro / "repro.py"
    for folder, status in [(model, 1), (Folder(tmp_path / "healthy"), 0)]:
        run = subprocess.run([sys.executable, script, folder.path], capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (status, "")
