"""`report` and `diff` account for each of their inputs once, and overwrite none."""

import shutil

import pytest
from report_support import finding, result

from llm_conformance.harness.cli import main
from llm_conformance.reports.merge import merge_runs
from llm_conformance.reports.publish import save_results_json
from llm_conformance.reports.results import Outcomes, Run


def job(folder, status="pass", **settings):
    save_results_json(Run([result(status, model=folder.name)], settings=settings), folder)
    return str(folder)


@pytest.mark.parametrize(
    ("shards", "status"),
    [
        ("a:1/2 a:2/2", 0),
        ("a:1/2 a:2/2 b:1/2 b:2/2 b:1/1", 0),
        (":1/2 :2/2 :1/2 :2/2", 0),  # two runs of a release that did not name them
        ("a:1/2", 2),
        ("a:1/2 a:1/2", 2),
        ("a:1/2 a:2/2 a:2/2", 2),
        ("a:1/2 b:2/2", 2),
        ("a:1/2 a:2/3", 2),
        (":1/2 :2/2 :1/2", 2),
    ],
)
def test_each_shard_is_needed_once(shards, status, tmp_path, capsys):
    for index, each in enumerate(shards.split()):
        run, _, shard = each.partition(":")
        job(tmp_path / "jobs" / str(index), shard=shard, **({"shard_of": run} if run else {}))
    assert main(["report", str(tmp_path / "jobs"), f"--out={tmp_path}/out", "--check"]) == status
    assert (": shard " in capsys.readouterr().out) == bool(status)


def test_a_copy_of_a_job_does_not_stand_for_another(tmp_path):
    jobs = [job(tmp_path / "a", started="today"), str(shutil.copytree(tmp_path / "a", tmp_path / "b"))]
    assert main(["report", *jobs, f"--out={tmp_path}/out", "--check", "--expect=2"]) == 2


@pytest.mark.parametrize("inputs", [["."], ["a", "b"], ["link/results.json", "b"]])
def test_a_report_does_not_overwrite_one_of_its_inputs(inputs, tmp_path, capsys):
    job(tmp_path / "a", "fail"), job(tmp_path / "b")
    (tmp_path / "link").symlink_to("a")
    kept = (tmp_path / "a/results.json").read_bytes()
    assert main(["report", *(str(tmp_path / each) for each in inputs), f"--out={tmp_path}/a"]) == 2
    assert "one of its inputs" in capsys.readouterr().err
    assert (tmp_path / "a/results.json").read_bytes() == kept


def test_a_diff_whose_old_side_holds_the_new_one_is_refused(tmp_path):
    job(tmp_path / "old")
    assert main(["diff", str(tmp_path), job(tmp_path / "latest", "fail")]) == 2


def test_a_cell_of_several_jobs_adds_up_their_cases():
    cells = [
        result("pass", outcomes=Outcomes(2, 0, {"why": 1}), held_inputs=["a", "b"]),
        result("fail", outcomes=Outcomes(1, 1), held_inputs=["c"], findings=[finding(failing={"b": 1.0})]),
        result("pass"),
    ]
    [cell] = merge_runs(Run([each]) for each in cells).results
    assert (cell.outcomes, cell.held_inputs) == (Outcomes(3, 1, {"why": 1}), ["a", "c"])
