"""Times `check llama32`, and `tools.parse` on llama-server, beside the previous release.

Run it on an idle machine, from a clone that has that release's commit. With the argument `scaling`, it
times a search with ten times as many examples. With `warm`, it skips the runs that fill the caches.
"""

import compileall
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(sys.executable).with_name("llm-conformance")
RELEASE = "b560c57"
TARGET_RATIO_BY_EFFORT = {"default": 0.6, "quick": 0.35}
SERVER_TARGET_SECONDS = 60


def measure_command(label: str, command: Sequence[Any], **environ: str) -> float:
    """Print the command's wall time, and the peak total memory of its processes."""
    started, peak = time.monotonic(), 0
    with psutil.Popen(
        command, env=os.environ | environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(process.memory_info().rss for process in [run, *run.children(recursive=True)])
                )
            with contextlib.suppress(psutil.TimeoutExpired):
                run.wait(0.25)
    seconds = time.monotonic() - started
    print(f"{label:48}{seconds:7.1f} s{peak / 1e6:7.0f} MB   exit {run.returncode}", flush=True)
    return seconds


def unpack_release(folder: Path) -> None:
    """Unpack the release, so that the command runs it when `folder` is on PYTHONPATH."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    (folder / "tree").mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder / "tree", check=True)
    shutil.copytree(folder / "tree" / "api", folder / "llm_conformance")
    for package in ("adapters", "fixtures", "harness", "reports", "suites"):
        shutil.copytree(folder / "tree" / package, folder / "llm_conformance" / package)
    compileall.compile_dir(folder / "llm_conformance", quiet=2)


def read_results(out: Path) -> list[dict[str, Any]]:
    return json.loads((out / "results.json").read_bytes())["results"]


def print_slowest(cells: list[dict[str, Any]]) -> None:
    for field in ("runtime", "property"):
        seconds = Counter[str]()
        for cell in cells:
            seconds[cell[field]] += cell["seconds"]
        print("  " + ", ".join(f"{name} {spent:.0f} s" for name, spent in seconds.most_common(10)))


def run_scaled_search(factor: int, out: Path) -> None:
    """Run the search-based properties on one runtime, with `factor` times as many generated examples."""
    properties = ("roundtrip.text", "agreement.decode", "special.stable", "chat", "cache")
    seed = random.randrange(1 << 31)  # a new seed, so that its inputs are not cached
    options = Options(("llama32",), ("transformers",), properties, seed=seed, out=out)
    with (
        mock.patch.object(Effort, "scale", lambda _, examples: factor * examples),
        Session(options) as session,
    ):
        for cell in plan_cells(options):
            session.judge(cell)


def compare_with_release(folder: Path, caches_are_warm: bool) -> None:
    unpack_release(release := folder / "release")
    check = [COMMAND, "check", f"--out={folder / 'out'}"]

    def measure(label: str, flags: list[str], path: Path | str = "") -> float:
        if not caches_are_warm:  # a first run generates the inputs and builds the models
            subprocess.run(check + flags, env=os.environ | {"PYTHONPATH": str(path)}, capture_output=True)
        return measure_command(label, check + flags, PYTHONPATH=str(path))

    release_seconds = measure(RELEASE, ["llama32"], release)
    for effort, target in TARGET_RATIO_BY_EFFORT.items():
        ratio = measure(f"--effort {effort}", ["llama32", f"--effort={effort}"]) / release_seconds
        print(f"  {ratio:.2f} times the release's time (target: {target})")
        print_slowest(read_results(folder / "out"))
    for label, path in ((RELEASE, release), ("now", "")):
        flags = ["agent", "--runtime=llama.cpp", "--property=tools.parse"]
        measure(f"tools.parse on llama-server, {label}", flags, path)
        [cell] = read_results(folder / "out")
        cases, seconds = cell["cases"], cell["seconds"]
        print(f"  {cases} cases in {seconds:.1f} s, {cases / seconds:.1f} per second")
    flags = ["agent", "--runtime=llama.cpp", "--property=serve", "--property=tools"]
    measure(f"serve and tools on llama-server (target: {SERVER_TARGET_SECONDS} s)", flags)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["scaled", factor]:
                run_scaled_search(int(factor), Path(scratch))
            case ["scaling"]:
                for factor in ("1", "10"):
                    measure_command(
                        f"generated examples times {factor}", [sys.executable, __file__, "scaled", factor]
                    )
            case arguments:
                compare_with_release(Path(scratch), caches_are_warm=arguments == ["warm"])
