"""`llm-conformance check` and `pytest`, run as users run them."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest
from fakes.models import write_model
from support import ROOT, command, judge, session, with_fake_runtime

from llm_conformance.reports.merge import merge_runs, read_result_files
from llm_conformance.reports.publish import REPORT_FILE_HEADER_PATTERNS


@pytest.fixture
def check(tmp_path):
    def run(*arguments, faults=()):
        model = write_model(tmp_path / "my model", *faults)
        flags = ["--effort=quick", f"--out={tmp_path / 'out'}"]
        return command("check", model, *flags, *arguments, cwd=tmp_path, env=with_fake_runtime(tmp_path))

    return run


def results(out):
    return json.loads((out / "results.json").read_text())["results"]


def test_a_failure_exits_1_and_shows_the_matrix_and_the_finding(check, tmp_path):
    done = check("--runtime=fake", "--property=special.ids", "--property=chat", "-v", faults=["second id"])
    assert done.returncode == 1
    rows = [line.split() for line in done.stdout.splitlines()]
    assert ["special.ids", "fail"] in rows and ["chat.agrees", "pass"] in rows
    assert ["input", '"<|end|>"'] in rows and ["HIGH", "special.ids", "fake"] in [row[:3] for row in rows]
    [finding] = results(tmp_path / "out")[0]["findings"]
    assert (tmp_path / "out" / finding["repro"] / "repro.py").is_file()


def test_report_prints_the_details_of_a_finished_run(check, tmp_path):
    done = check("--runtime=fake", "--property=special.ids", faults=["second id"])
    assert "[[known]]" not in done.stdout
    again = command("report", "out", "--out=out", "-v", cwd=tmp_path)
    assert (again.returncode, "[[known]]" in again.stdout) == (0, True), again.stdout + again.stderr


def test_a_warning_fails_only_when_strict(check):
    flags = ["--runtime=fake", "--property=pad.no_collision"]
    assert check(*flags, faults=["pad is eos"]).returncode == 0
    assert check(*flags, "--strict", faults=["pad is eos"]).returncode == 1


def test_a_run_that_judged_nothing_exits_2(check):
    done = check("--runtime=fake", "--property=cache")
    assert (done.returncode, "Nothing was judged" in done.stdout) == (2, True)


@pytest.mark.nightly
def test_a_model_whose_tokenizer_was_never_judged_is_not_green(model, tmp_path):
    model.remove("tokenizer.json")
    model.set("config.json", model_type="none")
    done = command("check", model.path, "--effort=quick", cwd=tmp_path)
    assert (done.returncode, "No tokenizer property was judged" in done.stdout) == (2, True), done.stdout
    out = tmp_path / "reports/latest"
    for text in [done.stdout, *((out / name).read_text() for name in ("report.html", "summary.md"))]:
        assert "the model has no tokenizer.json" in text and re.search(r"Judged \d+ of \d+ cells", text)
    assert "No tokenizer property" in (out / "junit.xml").read_text()
    assert command("report", out, "--check", "--out=merged", cwd=tmp_path).returncode == 2
    assert command("check", model.path, "--runtime=files", "--property=weights", cwd=tmp_path).returncode == 0


def test_a_missing_runtime_says_how_to_install_it(check, tmp_path):
    venv.create(tmp_path / "bare")
    bare = f"--python=torchtune={tmp_path / 'bare/bin/python'}"
    done = check("--runtime=fake", "--runtime=torchtune", bare, "--property=special.ids")
    assert (done.returncode, "pip install torchtune" in done.stdout) == (2, True)
    assert {result["status"] for result in results(tmp_path / "out")} == {"pass", "missing"}


@pytest.mark.parametrize(
    "flag",
    ["--runtime=vlm", "--property=nope", "--python=fake", "--known=absent.toml", "--llama-server=absent"],
)
def test_bad_usage_exits_2_with_the_cause(check, flag):
    done = check(flag)
    assert done.returncode == 2
    assert flag.partition("=")[2] in done.stderr and "Traceback" not in done.stderr


def test_an_unwritable_cache_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    environ = {"LLM_CONFORMANCE_CACHE": str(tmp_path / "file" / "cache")}
    done = command("check", "llama32", "--runtime=tiktoken", "--property=special", cwd=tmp_path, env=environ)
    assert done.returncode == 2
    assert "Cannot write to the cache folder" in done.stdout and "Traceback" not in done.stdout + done.stderr


def test_a_full_temporary_folder_is_named_and_is_no_finding(tmp_path, monkeypatch):
    model = write_model(tmp_path / "model")
    monkeypatch.setattr("llm_conformance.harness.search.run_cache.MIN_FREE_TEMP_BYTES", 1 << 70)
    with session("tokenizer") as fake:
        result = judge(fake, model, "fake", "roundtrip.text")
    assert (result.status, result.findings) == ("error", [])
    assert "TMPDIR" in result.reason


def test_results_that_cannot_be_written_are_still_shown(tmp_path):
    out = tmp_path / "out"
    environ = with_fake_runtime(tmp_path) | {"FAKE_TAKES": str(out)}  # so the run itself puts a file there
    flags = ["--runtime=fake", "--property=special.ids", f"--out={out}"]
    done = command("check", write_model(tmp_path / "model"), *flags, cwd=tmp_path, env=environ)
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (2, False)
    assert "1 pass" in done.stdout and f"Cannot write to {out}" in done.stdout


@pytest.mark.nightly
def test_jobs_give_the_same_results(check, tmp_path):
    def run(*jobs):
        flags = ["--runtime=fake", "--runtime=tokenizers", "--property=roundtrip.text", "--property=chat"]
        assert check(*flags, *jobs, faults=["eats tabs"]).returncode == 1
        return [result | {"seconds": 0} for result in results(tmp_path / "out")]

    assert run() == run("--jobs=2")


def pytest_run(*arguments, cwd=ROOT):
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=os.environ)


def test_markers_choose_cells(tmp_path):
    done = pytest_run("-m", "llama32 and llama_models and pad", f"--out={tmp_path}")
    assert done.returncode == 0
    assert {(r["model"], r["runtime"], r["property"], r["status"]) for r in results(tmp_path)} == {
        ("llama32", "llama-models", "pad.no_collision", "pass"),
        ("llama32", "llama-models", "pad.batch", "unsupported"),
    }


def test_pytest_prints_the_matrix_only_when_verbose(tmp_path):
    for flags, has_matrix in [([], False), (["-v"], True)]:
        done = pytest_run("-m", "llama32 and llama_models and pad", f"--out={tmp_path}", *flags)
        assert (["pad.no_collision", "pass"] in map(str.split, done.stdout.splitlines())) == has_matrix


def test_pytest_is_not_green_when_nothing_was_judged(tmp_path):
    assert pytest_run("-m", "llama32 and tiktoken and cache", f"--out={tmp_path}").returncode == 2


def test_the_package_adds_nothing_to_other_pytest_runs(tmp_path):
    assert "--no-known" not in pytest_run("--help", cwd=tmp_path).stdout


def test_a_config_alone_makes_no_run_green(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "llama", "vocab_size": 8}')
    for flags, status in [([], 2), (["--property=agreement.config"], 0)]:
        done = command("check", "./model", "--runtime=files", "--out=out", *flags, cwd=tmp_path)
        assert done.returncode == status, done.stdout
        assert command("report", "out", "--out=merged", "--check", cwd=tmp_path).returncode == status
        for view in ("junit.xml", "summary.md", "report.html"):
            assert ("Nothing was judged but" in (tmp_path / "out" / view).read_text()) == bool(status)


def read(path):
    return merge_runs(read_result_files([path]).values())


def test_a_real_run_fits_the_schema_and_writes_every_view(tmp_path):
    done = command("check", "llama32", "--runtime=llama-models", "--property=special.ids", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert read(tmp_path).results[0].status.judged
    assert all((tmp_path / name).stat().st_size for name in REPORT_FILE_HEADER_PATTERNS)


@pytest.mark.nightly
def test_an_interrupted_run_keeps_what_it_had(tmp_path):
    arguments = [Path(sys.executable).with_name("llm-conformance"), "check", "llama32", "--out", tmp_path]
    arguments += ["--runtime=files", "--runtime=tokenizers", "--effort=nightly"]  # outlasts the first save
    # A process that was started in the background hands down an ignored SIGINT.
    with subprocess.Popen(arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        while run.poll() is None and not ((tmp_path / "results.json").exists() and read(tmp_path).results):
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
    assert run.returncode != 0
    assert read(tmp_path).partial and read(tmp_path).results
    assert "cut short" in (tmp_path / "report.html").read_text(encoding="utf-8")
