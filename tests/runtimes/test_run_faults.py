"""What goes wrong around a run is not charged to a runtime, hides nothing, and prints no traceback."""

import json
import os
import signal
import struct
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from fakes.models import write_model
from support import ROOT, TESTS, command, judge, session, wait_for, with_fake_runtime

from llm_conformance.fixtures.errors import TooLarge
from llm_conformance.fixtures.resolve import resolve_model_argument

PROGRAM = Path(sys.executable).with_name("llm-conformance")


def default_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a run in the background hands down an ignored one


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("runner", ["check", "pytest"])
@pytest.mark.nightly
def test_a_run_that_ends_before_its_first_cell_leaves_no_green_report(tmp_path, how, runner):
    out, environ = tmp_path / "out", with_fake_runtime(tmp_path) | {"FAKE_PIDS": str(tmp_path / "pids")}
    flags = ["--runtime=fake", "--property=roundtrip.text", "--effort=quick", f"--out={out}"]
    assert command("check", write_model(tmp_path / "healthy"), *flags, env=environ).returncode == 0
    model = write_model(tmp_path / "model", "hang")
    start = (
        [PROGRAM, "check", model]
        if runner == "check"
        else [sys.executable, "-m", "pytest", f"--model={model}"]
    )
    with subprocess.Popen(
        [*start, *flags], cwd=ROOT, env=os.environ | environ, preexec_fn=default_interrupts
    ) as run:
        wait_for((tmp_path / "pids").exists)
        run.send_signal(how)
    assert run.returncode != 0
    saved = json.loads((out / "results.json").read_bytes())
    assert (saved["partial"], saved["results"]) == (True, [])
    assert not any(words in file.read_text() for file in out.glob("*.*") for words in ("healthy", "1 pass"))


def test_an_interrupt_while_the_command_is_importing(tmp_path):
    (tmp_path / "pytest.py").write_text("raise KeyboardInterrupt")
    flags = [write_model(tmp_path / "model"), "--runtime=files", "--property=special.ids", "--out=out"]
    assert command("check", *flags, cwd=tmp_path).returncode == 0
    done = command("check", *flags, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert json.loads((tmp_path / "out/results.json").read_bytes())["partial"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{}")])
@pytest.mark.nightly
def test_a_damaged_file_of_the_cache_is_built_again(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(tmp_path))
    folder = resolve_model_argument("llama32").folder
    content = (folder.path / "tokenizer_config.json").read_bytes()
    damage(folder.path / "tokenizer_config.json")
    assert (folder.path / "tokenizer_config.json").read_bytes() == content


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_worker_that_is_killed_from_outside_is_no_finding(tmp_path, monkeypatch, how):
    pids = tmp_path / "pids"
    monkeypatch.setenv("FAKE_PIDS", str(pids))

    def kill():
        wait_for(lambda: pids.exists() and pids.read_text())
        os.kill(int(pids.read_text()), how)

    threading.Thread(target=kill, daemon=True).start()
    with session("tokenizer") as fake:
        result = judge(
            fake, model := write_model(tmp_path / "model", "waits to be killed"), "fake", "roundtrip.text"
        )
        assert (result.status, result.findings) == ("error", [])
        assert "killed from outside" in result.reason
        assert judge(fake, model, "fake", "special.ids").status == "pass"


def test_a_worker_that_is_killed_between_cells_costs_nothing(tmp_path):
    with session("tokenizer") as fake:
        assert judge(fake, model := write_model(tmp_path), "fake", "special.ids").status == "pass"
        os.kill(pid := fake.runtime("fake")._process._process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert judge(fake, model, "fake", "special.stable").status == "pass"


def test_an_input_that_gets_its_worker_killed_every_time_is_a_finding(tmp_path):
    with session("tokenizer") as fake:
        result = judge(fake, write_model(tmp_path, "kills itself"), "fake", "roundtrip.text")
    assert (result.status, result.findings[0].kind, result.findings[0].input) == ("fail", "crash", "\r")


@pytest.mark.parametrize(("faults", "status"), [([], 0), (["second id"], 1)])
def test_a_closed_pipe_changes_no_exit_status(tmp_path, faults, status):
    reader, writer = os.pipe()
    os.close(reader)
    for arguments, wanted in [
        (
            ["check", write_model(tmp_path / "model", *faults), "--runtime=fake", "--property=special.ids"],
            status,
        ),
        (["list"], 0),
    ]:
        environ = os.environ | with_fake_runtime(tmp_path)
        done = subprocess.run(
            [PROGRAM, *arguments], stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, env=environ
        )
        assert (done.returncode, b"Error" in done.stderr) == (wanted, False), done.stderr
    os.close(writer)


def test_a_latin_1_terminal_gets_escapes(tmp_path):
    model = write_model(tmp_path / "語", "second id")
    environ = with_fake_runtime(tmp_path) | {"PYTHONIOENCODING": "latin-1"}
    done = command("check", model, "--runtime=fake", "--property=special.ids", cwd=tmp_path, env=environ)
    assert (done.returncode, "\\u8a9e" in done.stdout, "Traceback" in done.stderr) == (1, True, False)


def damaged_zips(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("case.json", (TESTS / "format_1/case.json").read_bytes())
    whole = file.read_bytes()
    record = whole.rindex(b"PK\x01\x02")
    yield whole[:100]
    yield whole[:39] + b"\xff" * 20 + whole[59:]  # the compressed data
    yield whole[: record + 8] + b"\x01" + whole[record + 9 :]  # a password
    yield whole[: record + 10] + b"\x63" + whole[record + 11 :]  # an unknown method
    yield whole[: record + 24] + struct.pack("<I", 1 << 31) + whole[record + 28 :]  # 2 GB


def test_a_damaged_zip_is_named(tmp_path):
    for content in damaged_zips(tmp_path / "case.zip"):
        (tmp_path / "case.zip").write_bytes(content)
        done = command("replay", tmp_path / "case.zip")
        assert (done.returncode, "case.zip is damaged" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(("name", "run"), [("case.json", "replay"), ("results.json", "report")])
def test_deep_nesting_is_refused(tmp_path, name, run):
    text = (TESTS / "format_1" / name).read_text()
    (tmp_path / name).write_text(
        text.replace('"expected": ', f'"deep": {"[" * 900}{"]" * 900}, "expected": ', 1)
    )
    done = command(run, name, cwd=tmp_path)
    assert (done.returncode, "more than 64 levels" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "setting",
    [{"rope_scaling": "linear"}, {"num_attention_heads": 0}, {"model_type": "qwen2", "rope_scaling": 1}],
)
def test_no_twin_is_made_of_a_config_with_a_wrong_type(model, setting):
    model.set("config.json", **setting)
    with session() as real:
        result = judge(real, model.path, "mlx-lm", "cache.prefix")
    assert (result.status, f"config.json: {list(setting)[-1]} is" in result.reason) == ("error", True)


def sparse(file, start, size):
    with file.open("wb") as stream:
        stream.write(start)
        stream.truncate(size)
    return file


def gguf_with(file, value, size):
    return sparse(file, b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"a" + value, size)


PAST_A_LIMIT = {
    "256 MB": lambda m: sparse(m.path / "tokenizer.json", b"{", 1 << 30).parent,
    "2,000,000": lambda m: (
        m.write("tokenizer.json", '{"model": {"vocab": {' + '"a":0,' * 2_000_001) or m.path
    ),
    "4,000,000": lambda m: m.write("tokenizer.json", "[" + "0," * 4_000_001) or m.path,
    "has 2,000,001 tokens": lambda m: (
        m.edit("tokenizer.json", lambda t: t["added_tokens"][-1].update(id=2_000_000)) or m.path
    ),
    "sliding_window_pattern": lambda m: m.set("config.json", sliding_window_pattern=10000) or m.path,
    "num_hidden_layers": lambda m: m.set("config.json", text_config={"num_hidden_layers": 10**9}) or m.path,
    "64 MB": lambda m: gguf_with(m.path / "a.gguf", struct.pack("<IQ", 8, 300 << 20), 301 << 20),
    "2,000,001 entries": lambda m: gguf_with(
        m.path / "a.gguf", struct.pack("<IIQ", 9, 8, 2_000_001), 20 << 20
    ),
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_a_model_past_a_limit_is_refused_whole(model, words):
    with pytest.raises(TooLarge, match=words):
        resolve_model_argument(str(PAST_A_LIMIT[words](model)))


@pytest.mark.parametrize("key", ["num_key_value_heads", "pad_token_id"])
def test_a_wrong_type_that_stops_a_check_is_named(model, key):
    model.set("config.json", **{key: {"a": []}})
    with session() as real:
        results = [judge(real, model.path, "files", id) for id in ("weights.shapes", "weights.trained")]
    [reason] = {result.reason for result in results if result.status == "error"}
    assert f"config.json: {key} is" in reason
