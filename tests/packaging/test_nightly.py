"""The workflows and tox.ini, which cannot be run here, must at least agree with the project."""

import itertools
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from support import ROOT

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.plugin import marker_of

NIGHTLY = (ROOT / ".github/workflows/nightly.yml").read_text()


def jobs():
    matrix = yaml.safe_load(NIGHTLY)["jobs"]["judge"]["strategy"]["matrix"]
    excluded = matrix.pop("exclude")
    every = [dict(zip(matrix, values, strict=True)) for values in itertools.product(*matrix.values())]
    return [job for job in every if not any(rule.items() <= job.items() for rule in excluded)]


def test_the_matrix_runs_every_tox_environment_and_each_judges_its_runtime():
    pytest.importorskip("tox")
    command = [sys.executable, "-m", "tox", "config", "-k", "commands", "--colored=no"]
    config = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    asked = dict(re.findall(r"\[testenv:(\S+)\]\ncommands = .*--runtime=(\S+)", config))

    expected = {"files-tested": "files"} | {
        f"{marker_of(name)}-{release}": f"{name}=={release}"
        for name in installed_adapters().keys() - {"files", "url"}
        for release in ("tested", "latest")
    }
    assert asked == expected
    assert {f"{job['runtime']}-{job['release']}" for job in jobs()} == asked.keys()


def test_the_verdict_expects_a_result_from_every_job():
    assert f"--expect {len(jobs())}\n" in NIGHTLY


def test_tox_pins_the_tested_torch():
    [pin] = re.findall(r"\btorch==\S+", (ROOT / "tox.ini").read_text())
    assert pin in (ROOT / "constraints.txt").read_text().split()


def test_actionlint_accepts_the_workflows():
    program = shutil.which("actionlint", path=f"{sys.prefix}/actionlint/bin") or shutil.which("actionlint")
    if not program:
        pytest.skip("actionlint is not installed")
    done = subprocess.run([program, *ROOT.glob(".github/workflows/*.yml")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
