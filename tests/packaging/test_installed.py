"""The package as users install it: from a wheel or a git URL, without extras, with a third-party adapter."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, shared

OPTIONAL_RUNTIMES = {"transformers", "torchtune", "mlx-lm", "exllamav2", "exllamav3"}


def run(*command, **settings):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)


def uv(*arguments):
    done = run(sys.executable, "-m", "uv", *arguments, env=os.environ | {"UV_NATIVE_TLS": "1"})
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with a copy of the working tree, so that building leaves the checkout clean."""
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
    """Runs `check` as on a fresh machine, with no cached release and no llama-server on PATH."""
    environ = os.environ | {
        "LLM_CONFORMANCE_CACHE": str(folder / "cache"),
        "PATH": os.defpath,
    }
    done = run(bin / "llm-conformance", "check", *arguments, "--effort=quick", cwd=folder, env=environ)
    return done, json.loads((folder / "reports/latest/results.json").read_text())["results"]


def test_the_wheel_runs_without_torch_and_names_what_is_missing(from_wheel, tmp_path):
    assert run(from_wheel / "python", "-c", "import torch").returncode == 1
    done, results = check(from_wheel, tmp_path, "llama32")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {r["runtime"] for r in results if r["status"] == "missing"} >= OPTIONAL_RUNTIMES
    assert {r["runtime"] for r in results if r["status"] == "pass"} >= {"files", "tiktoken", "llama-models"}
    assert all(f"pip install {name}" in done.stdout for name in OPTIONAL_RUNTIMES)
    assert (tmp_path / "reports/latest/report.html").is_file()


@pytest.mark.nightly
def test_the_package_installs_from_a_git_url(source, tmp_path):
    bin = install(tmp_path / "venv", f"git+{source.as_uri()}")
    done, results = check(bin, tmp_path, "llama32", "--property=special.ids")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {r["status"] for r in results} >= {"pass", "missing"}


@pytest.mark.parametrize("folder", ["examples", "tests/format_1"])  # the current and the released example
def test_a_third_party_adapter_works_with_properties_ledgers_and_repro_scripts(
    source, from_wheel, tmp_path, folder
):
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
    script_run = run(from_wheel / "python", script, phi3)
    assert (script_run.returncode, "\nIndexError: " in script_run.stderr) == (1, True)
