"""The GitHub workflows and tox.ini are consistent with the rest of the project."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from support import ROOT, command

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.options import Options
from llm_conformance.harness.plugin import marker_name_for
from llm_conformance.harness.run.plan import plan_cells


@pytest.fixture(scope="module")
def jobs():
    pytest.importorskip("tox")
    return json.loads(subprocess.check_output([sys.executable, "scripts/nightly_jobs.py"], cwd=ROOT))


def test_the_matrix_runs_every_tox_environment_and_each_judges_its_runtime(jobs):
    command = [sys.executable, "-m", "tox", "config", "-k", "commands", "--colored=no"]
    config = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    runtime_by_environment = dict(re.findall(r"\[testenv:(\S+)\]\ncommands = .*--runtime=(\S+)", config))

    expected = {"files-tested": "files"} | {
        f"{marker_name_for(name)}-{release}": f"{name}=={release}"
        for name in installed_adapters().keys() - {"files", "url"}
        for release in ("tested", "latest")
    }
    assert runtime_by_environment == expected
    assert {job["environment"] for job in jobs} == runtime_by_environment.keys()


def test_each_environment_has_all_its_shards_within_githubs_job_limit(jobs):
    for job in jobs:
        shards_of_job = [other["shard"] for other in jobs if other | {"shard": 0} == job | {"shard": 0}]
        assert shards_of_job == list(range(1, job["shards"] + 1))
    assert len(jobs) <= 256


def test_shards_partition_the_cells_evenly():
    options = Options(models=("llama32", "phi3", "agent"), properties=("cache",))
    shards = [plan_cells(replace(options, shard=(index, 4))) for index in (1, 2, 3, 4)]
    assert Counter(cell for shard in shards for cell in shard) == Counter(plan_cells(options))
    groups = [{(cell.model, cell.runtime) for cell in shard} for shard in shards]
    assert sum(map(len, groups)) == len(set().union(*groups))
    assert max(map(len, groups)) - min(map(len, groups)) <= 1


@pytest.mark.parametrize("shard", ["0/2", "3/2", "2", "a/b", "1/0"])
def test_an_invalid_shard_is_rejected(tmp_path, shard):
    done = command("check", "llama32", f"--shard={shard}", cwd=tmp_path)
    assert (done.returncode, "--shard takes I/N" in done.stderr) == (2, True)


def test_tox_pins_the_tested_torch():
    [pin] = re.findall(r"\btorch==\S+", (ROOT / "tox.ini").read_text())
    assert pin in (ROOT / "constraints.txt").read_text().split()


def test_actionlint_accepts_the_workflows():
    program = shutil.which("actionlint", path=f"{sys.prefix}/actionlint/bin") or shutil.which("actionlint")
    if not program:
        pytest.skip("actionlint is not installed")
    done = subprocess.run([program, *ROOT.glob(".github/workflows/*.yml")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
