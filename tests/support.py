"""Helpers shared by the tests."""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.errors import ModelError, Unreachable
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared"
LLAMA_CPP_CHECKOUT = {"llama.cpp": Path(path)} if (path := os.environ.get("LLAMA_CPP_SOURCE")) else {}
NO_CHECKOUT = "$LLAMA_CPP_SOURCE does not name a checkout of llama.cpp"
LLAMA_CPP_MODELS = os.environ.get("LLAMA_CPP_MODELS")  # the folder `models` of a checkout
IN_LLAMA_CPP = {
    f"templates/{ours}.jinja": f"templates/{theirs}.jinja"
    for ours, theirs in {
        "GLM-4.7": "GLM-4.7-Flash",
        "Gemma-4": "google-gemma-4-31B-it",
        "Hermes-3": "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "Kimi-K2": "moonshotai-Kimi-K2",
        "Llama-3.1": "meta-llama-Llama-3.1-8B-Instruct",
        "Llama-3.2": "meta-llama-Llama-3.2-3B-Instruct",
        "Mistral-Nemo": "mistralai-Mistral-Nemo-Instruct-2407",
        "Qwen3.5": "Qwen3.5-4B",
        "gpt-oss": "openai-gpt-oss-120b",
    }.items()
}
FILES_LEFT_OUT = {
    "Qwen/Qwen2.5-7B-Instruct": ["tokenizer.json"],
    "Qwen/Qwen3-0.6B": ["vocab.json", "merges.txt"],
    "mistralai/Mistral-Nemo-Base-2407": [
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")
    ],
}
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)


def shared(relative):
    """A published file that we may not redistribute: from ../shared, or else from llama.cpp or the hub.

    Skips if none has it.
    """
    candidates = [SHARED / relative]
    name = relative.removeprefix("gguf/") if relative.startswith("gguf/") else IN_LLAMA_CPP.get(relative)
    if LLAMA_CPP_MODELS and name:
        candidates.append(Path(LLAMA_CPP_MODELS, name).absolute())
    if found := next(filter(Path.exists, candidates), None):
        return found
    if relative.startswith("models/"):
        _, publisher, model, *file = relative.split("/")
        with contextlib.suppress(ModelError):
            return _from_hub(f"{publisher}/{model}").joinpath(*file)
    pytest.skip(f"../shared/{relative} is absent")


@functools.cache
def _from_hub(name):
    """Links the model's files, except those that our tests do without."""
    downloaded = resolve_model_argument(name).folder.path
    folder = Path(tempfile.mkdtemp(dir=os.environ["LLM_CONFORMANCE_TEST_OUT"]), name)
    folder.mkdir(parents=True)
    for file in downloaded.iterdir():
        if file.name not in FILES_LEFT_OUT.get(name, ()) and "safetensors" not in file.name:
            (folder / file.name).symlink_to(file)
    return folder


def require_phi3():
    """That profile's files come from ../shared or from the hub."""
    try:
        resolve_model_argument("phi3")
    except Unreachable as error:
        pytest.skip(str(error))


def session(*fakes, **options):
    """A Session with the real adapters and the named modules of tests/fakes."""
    modules = [importlib.import_module(f"fakes.{name}") for name in fakes]
    adapters = installed_adapters() | {module.ADAPTER.name: module for module in modules}
    if "out" not in options:
        options["out"] = Path(tempfile.mkdtemp(dir=os.environ["LLM_CONFORMANCE_TEST_OUT"]))
    return Session(Options(**{"effort": Effort.QUICK} | options), adapters)


def judge(session, model, runtime, property):
    """The cell's result. Skips the test if the runtime is not installed."""
    result = session.judge(Cell(str(model), runtime, property))
    if result.status == "missing":
        pytest.skip(result.reason)
    return result


def command(*arguments, cwd=None, env=None):
    """Run `llm-conformance` as a user would."""
    program = Path(sys.executable).with_name("llm-conformance")
    environ = os.environ | (env or {})
    return subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=environ
    )


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def with_fake_runtime(folder, module="tokenizer"):
    """Environment variables under which a command discovers this module of tests/fakes as an adapter."""
    dist_info = folder / "site" / "fake-1.0.dist-info"
    dist_info.mkdir(parents=True, exist_ok=True)
    (dist_info / "METADATA").write_text("Name: fake\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(f"[llm_conformance.adapters]\nfake = fakes.{module}\n")
    return {"PYTHONPATH": os.pathsep.join([str(dist_info.parent), str(TESTS)])}
