"""A run survives whatever a runtime does to its worker, and leaves no process behind however it ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from fakes.models import write_model
from support import ROOT, judge, session, wait_for, with_fake_runtime


@pytest.mark.parametrize(
    ("fault", "kind", "input"),
    [("segfault", "crash", "\r"), ("exits", "raises SystemExit", "\r"), ("hang", "hang", "\t")],
)
def test_a_worker_crash_or_hang_is_a_finding_and_the_run_continues(tmp_path, fault, kind, input):
    model = write_model(tmp_path, fault)
    with session("tokenizer", timeout=1.5) as fake:
        result = judge(fake, model, "fake", "roundtrip.text")
        assert (result.status, result.findings[0].kind, result.findings[0].input) == ("fail", kind, input)
        assert judge(fake, model, "fake", "special.ids").status == "pass"


def test_printing_does_not_disturb_a_worker(tmp_path):
    with session("tokenizer") as fake:
        assert judge(fake, write_model(tmp_path, "prints"), "fake", "roundtrip.text").status == "pass"


def test_a_bug_in_the_adapter_is_an_error_not_a_finding(tmp_path):
    with session("tokenizer") as fake:
        result = judge(fake, write_model(tmp_path, "adapter bug"), "fake", "roundtrip.text")
    assert (result.status, result.findings) == ("error", [])
    assert "no_such_method" in result.reason


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_run(tmp_path, signal_number):
    model, pids = write_model(tmp_path / "model", "hang"), tmp_path / "pids"
    flags = [f"--model={model}", "--runtime=fake", "--property=roundtrip.text", f"--out={tmp_path / 'out'}"]
    environ = os.environ | with_fake_runtime(tmp_path) | {"FAKE_PIDS": str(pids)}
    command = [sys.executable, "-m", "pytest", *flags]
    # A process that was started in the background inherits an ignored SIGINT, so restore the default.
    with subprocess.Popen(
        command, cwd=ROOT, env=environ, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        wait_for(lambda: pids.exists() and pids.read_text().endswith("\n"))
        descendants = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        assert set(map(int, pids.read_text().split())) <= set(descendants)
        run.send_signal(signal_number)
    assert run.returncode != 0
    wait_for(lambda: not any(map(is_alive, descendants)))
