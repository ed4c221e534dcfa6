"""The package as others get it: a wheel or a git URL, with no extras, and beside a third party's adapter."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, shared

HEAVY = {"transformers", "torchtune", "mlx-lm", "exllamav2", "exllamav3"}


def run(*command, **settings):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)


def uv(*arguments):
    done = run(sys.executable, "-m", "uv", *arguments, env=os.environ | {"UV_NATIVE_TLS": "1"})
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("source") / "repository"
    ignored = shutil.ignore_patterns(".*", "latest", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, ignore=ignored, symlinks=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
        run("git", *arguments, cwd=copy, check=True)
    return copy


def install(folder, *requirements):
    uv("venv", folder, "--python", sys.executable)
    uv("pip", "install", "--python", folder, *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--out-dir", folder, source)
    return install(folder / "venv", *folder.glob("*.whl"))


def check(bin, folder, *arguments):
    """As on a fresh machine: no cached release, and no llama-server on PATH."""
    environ = os.environ | {
        "LLM_CONFORMANCE_CACHE": str(folder / "cache"),
        "PATH": os.defpath,
    }  # a fresh machine
    done = run(bin / "llm-conformance", "check", *arguments, "--effort=quick", cwd=folder, env=environ)
    return done, json.loads((folder / "reports/latest/results.json").read_text())["results"]


def test_the_wheel_runs_without_torch_and_names_what_is_missing(from_wheel, tmp_path):
    assert run(from_wheel / "python", "-c", "import torch").returncode == 1
    done, results = check(from_wheel, tmp_path, "llama32")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {r["runtime"] for r in results if r["status"] == "missing"} >= HEAVY
    assert {r["runtime"] for r in results if r["status"] == "pass"} >= {"files", "tiktoken", "llama-models"}
    assert all(f"pip install {name}" in done.stdout for name in HEAVY)
    assert (tmp_path / "reports/latest/report.html").is_file()


def test_a_git_url_installs_the_same(source, tmp_path):
    bin = install(tmp_path / "venv", f"git+{source.as_uri()}")
    done, results = check(bin, tmp_path, "llama32", "--property=special.ids")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {r["status"] for r in results} >= {"pass", "missing"}


@pytest.mark.parametrize("folder", ["examples", "tests/format_1"])  # as it is today, and as it was released
def test_a_third_partys_adapter_gets_the_matrix_the_ledger_and_repros(source, from_wheel, tmp_path, folder):
    example = source / folder / "sentencepiece-adapter"
    uv("pip", "install", "--python", from_wheel.parent, "--reinstall", "--no-deps", example)
    phi3 = shared("models/microsoft/Phi-3-mini-128k-instruct")
    flags = ["--runtime=sentencepiece", f"--known={example / 'known.toml'}"]
    done, results = check(from_wheel, tmp_path, phi3, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    by_property = {result["property"]: result for result in results}
    assert by_property["agreement.encode"]["status"] == "pass"
    assert by_property["roundtrip.every_id"]["status"] == "known"
    script = (
        tmp_path / "reports/latest" / by_property["roundtrip.every_id"]["findings"][0]["repro"] / "repro.py"
    )
    shown = run(from_wheel / "python", script, phi3)
    assert (shown.returncode, "\nIndexError: " in shown.stderr) == (1, True)
