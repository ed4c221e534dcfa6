"""Helpers shared by the tests."""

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
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session

TESTS = Path(__file__).parent
ROOT = TESTS.parent
SHARED = ROOT.parent / "shared"
LLAMA_CPP_CHECKOUT = {"llama.cpp": Path(path)} if (path := os.environ.get("LLAMA_CPP_SOURCE")) else {}
NO_CHECKOUT = "$LLAMA_CPP_SOURCE does not name a checkout of llama.cpp"
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)


def shared(relative):
    """A path in ../shared, which holds published model files that we may not redistribute.

    Skips if absent.
    """
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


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
