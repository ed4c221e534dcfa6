"""The jobs of a night, the commands that run and follow them up, the workflows and tox.ini."""

import importlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from dataclasses import replace
from datetime import date, timedelta

import pytest
from fakes.models import write_model
from report_support import finding, result
from support import ROOT, command, judge, session

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.environments import pypi, releases
from llm_conformance.harness.options import Options
from llm_conformance.harness.plugin import marker_name_for
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.workers.gaps import read_declared_gaps
from llm_conformance.reports.publish import write_all_reports
from llm_conformance.reports.results import Run, Status

NIGHT = date(2027, 1, 1)


@pytest.fixture
def nightly_jobs(monkeypatch):
    """Every runtime seems to have a newer release, which gives the largest night."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(releases, "published_versions", lambda _: ["99998", "99999"])
    monkeypatch.setattr(pypi, "has_solution", lambda *_: True)
    return importlib.import_module("nightly_jobs")


def test_each_tox_environment_judges_its_runtime():
    pytest.importorskip("tox")
    command = [sys.executable, "-m", "tox", "config", "-k", "commands", "--colored=no"]
    config = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    runtime_by_environment = dict(re.findall(r"\[testenv:(\S+)\]\ncommands = .*--runtime=(\S+)", config))

    assert runtime_by_environment == {"files-tested": "files"} | {
        f"{marker_name_for(name)}-{release}": f"{name}=={release}"
        for name in installed_adapters().keys() - {"files", "url"}
        for release in ("tested", "latest")
    }


def test_a_night_has_every_runtime_in_at_most_40_jobs(nightly_jobs):
    specs = {spec for job in nightly_jobs.linux_jobs(NIGHT) for spec in job.runtimes}
    for name in installed_adapters().keys() - {"files", "url"}:
        assert {f"{name}==tested", f"{name}==99999"} <= specs
    matrix = nightly_jobs.workflow_matrix(NIGHT)
    assert len({(job["os"], job["job"]) for job in matrix}) == len(matrix) <= 40


def test_latest_is_skipped_where_it_is_the_tested_release(nightly_jobs, monkeypatch):
    monkeypatch.setattr(
        releases, "published_versions", lambda adapter: ["0.0.1", releases.tested_version(adapter)]
    )
    assert not [job for job in nightly_jobs.linux_jobs(NIGHT) if job.name.endswith("latest")]


def test_latest_goes_back_past_a_release_whose_dependencies_are_missing(nightly_jobs, monkeypatch, capsys):
    monkeypatch.setattr(pypi, "has_solution", lambda _, version: version != "99999")
    [job] = [job for job in nightly_jobs.linux_jobs(NIGHT) if job.name == "litellm-latest"]
    assert job.runtimes == ("litellm==99998",)
    assert "litellm 99999 is not tested" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "runtime"),
    [
        ("architectures-transformers", "transformers"),
        ("architectures-mlx-lm", "mlx-lm"),
        ("architectures-upstream", "transformers"),
        ("ports-upstream", "transformers"),
    ],
)
def test_a_week_has_every_architecture(nightly_jobs, name, runtime):
    jobs = [job for days in range(7) for job in nightly_jobs.linux_jobs(NIGHT + timedelta(days))]
    architectures = read_declared_gaps(installed_adapters()[runtime].ADAPTER.gaps).architectures
    models = {model for job in jobs if job.name == name for model in job.models}
    assert models == {f"tiny:{architecture}" for architecture in architectures}


def test_a_cycle_searches_every_profile_and_architecture_deeply(nightly_jobs):
    nights = [NIGHT + timedelta(days) for days in range(nightly_jobs.NIGHTS_PER_CYCLE)]
    jobs = [job for night in nights for job in nightly_jobs.linux_jobs(night) if job.name.startswith("deep-")]
    searched = {
        (model, spec.partition("==")[0]) for job in jobs for model in job.models for spec in job.runtimes
    }
    for name in installed_adapters().keys() - {"url"}:
        expected = PROFILES.keys() - nightly_jobs.UNSUPPORTED_PROFILES.get(name, ())
        assert {profile for profile in PROFILES if (profile, name) in searched} == expected
    for name in ("transformers", "mlx-lm"):
        architectures = read_declared_gaps(installed_adapters()[name].ADAPTER.gaps).architectures
        assert {(f"tiny:{architecture}", name) for architecture in architectures} <= searched


@pytest.mark.nightly
def test_the_deep_search_leaves_out_exactly_the_profiles_that_a_library_cannot_load(nightly_jobs):
    properties = ("roundtrip.text", "cache.prefix")
    with session() as libraries:
        for name in (*nightly_jobs.LIBRARIES, *nightly_jobs.LINUX_LIBRARIES):
            unsupported = {
                profile
                for profile in PROFILES
                if not any(judge(libraries, profile, name, id).status.judged for id in properties)
            }
            assert unsupported == set(nightly_jobs.UNSUPPORTED_PROFILES.get(name, ())), name


def test_an_interrupted_night_resumes_and_is_compared_with_the_one_before(
    nightly_jobs, monkeypatch, tmp_path, capfd
):
    run_night = importlib.import_module("run_night")
    jobs = [
        nightly_jobs.Job(name, (str(write_model(tmp_path / name)),), ("files",), "quick")
        for name in ("done", "cut")
    ]
    monkeypatch.setattr(run_night, "linux_jobs", lambda _: jobs)
    monkeypatch.setattr(run_night, "macos_jobs", lambda _: jobs)
    earlier = [result("fail", "tiny:llama", "r"), result("pass", "rotated out")]
    write_all_reports(Run(earlier), tmp_path / "2020-01-01/site")
    write_all_reports(Run([result("pass", "tiny:llama", "r")]), tmp_path / "2020-01-02/jobs/done")
    write_all_reports(Run(partial=True), tmp_path / "2020-01-02/jobs/cut")
    monkeypatch.setattr(sys, "argv", ["nightly", f"--out={tmp_path}"])

    assert run_night.main() == 0
    output = capfd.readouterr().out
    assert re.search(r"done +already done\ncut .* exit 0", output)
    assert "0 newly failing, 1 fixed, 0 no longer judged" in output
    assert (tmp_path / "2020-01-02/site/report.html").exists()
    assert (
        json.loads((tmp_path / "2020-01-02/jobs/cut/results.json").read_text())["settings"]["seed"]
        == 20200102
    )


def test_one_job_has_its_own_status_and_leaves_the_night_unfinished(nightly_jobs, monkeypatch, tmp_path):
    run_night = importlib.import_module("run_night")
    jobs = [nightly_jobs.Job(status, (), ()) for status in ("pass", "fail")]
    monkeypatch.setattr(run_night, "linux_jobs", lambda _: jobs)
    monkeypatch.setattr(run_night, "macos_jobs", lambda _: jobs)
    for job in jobs:
        write_all_reports(Run([result(job.name, job.name)]), tmp_path / "2020-01-02/jobs" / job.name)

    for name, status in (("pass", 0), ("fail", 1)):
        monkeypatch.setattr(sys, "argv", ["nightly", f"--out={tmp_path}", f"--job={name}"])
        assert run_night.main() == status
    assert run_night.night_to_run(tmp_path) == date(2020, 1, 2)


def test_ledger_proposes_entries_to_close_to_narrow_and_to_confirm(tmp_path):
    def known(id):
        return [finding(Status.KNOWN, known={"id": id, "reason": "It differs.", "upstream": None})]

    new = finding(summary="Tabs\nare lost.", entry='[[known]]\nid = "new"\n', repro="repro/tabs")
    results = [
        result("known", "a", version="1", findings=known("gone")),
        result("fixed", "a", version="2", stale=["gone", "partly"]),
        result("known", "b", version="2", findings=known("partly")),
        *(result("fail", model, "other", findings=[new]) for model in "ab"),
    ]
    write_all_reports(Run(results), tmp_path)
    output = command("ledger", tmp_path).stdout

    assert re.search('Close gone: its input passes in r 2 on a. .*"<2"', output)
    assert "Narrow partly: its input passes in r 2 on a, but the fault still occurs on b." in output
    assert "Confirm it with repro/tabs/repro.py" in output
    assert tomllib.loads(output) == {"known": [{"id": "new"}]}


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
