"""Times `check llama32`, and compares it with the first release and with the runtimes' loading time.

Run it on an idle machine, from a clone that has the first release's commit. With the argument `scaling`, it
times a search with ten times as many examples.
"""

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

from llm_conformance.adapters.errors import Missing, Unsupported
from llm_conformance.adapters.registry import default_runtimes
from llm_conformance.adapters.roles import Server, Tokenizer, Twin
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(sys.executable).with_name("llm-conformance")
FIRST_RELEASE = "79ac62f"
TARGET_RATIOS = {"default": 1.25, "the first release's properties": 0.75, "quick": 0.5}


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
    print(f"{label:44}{seconds:7.1f} s{peak / 1e6:7.0f} MB   exit {run.returncode}", flush=True)
    return seconds


def unpack_release(folder: Path) -> None:
    """Unpack the first release, so that the command runs it when `folder` is on PYTHONPATH."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
    (folder / "tree").mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder / "tree", check=True)
    for package in ("adapters", "fixtures", "harness", "reports", "suites"):
        shutil.copytree(folder / "tree" / package, folder / "llm_conformance" / package)


def time_runtime_loading() -> float:
    """The time for all runtimes in turn to import, load a tokenizer and a twin, and start a server."""
    started = time.monotonic()
    with Session(Options()) as session:
        for name in default_runtimes():
            session.close_runtimes_except(name)
            for kind in (Tokenizer, Twin, Server):
                with contextlib.suppress(Missing, Unsupported):
                    session.runtime(name).open(session.model("llama32"), kind)
    return time.monotonic() - started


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


def compare_with_first_release(folder: Path) -> None:
    unpack_release(release := folder / "release")
    check = [COMMAND, "check", "llama32", f"--out={folder / 'out'}"]
    # Warm-up runs: they generate the inputs and build the files that the timed runs then find in the cache.
    two_runtimes = ["--runtime=tokenizers", "--runtime=llama.cpp"]
    measure_command("a first run, to fill the caches", check)
    for flags, path in ((two_runtimes, release), ([*two_runtimes, "--effort=quick"], "")):
        subprocess.run(check + flags, env=os.environ | {"PYTHONPATH": str(path)}, capture_output=True)
    release_seconds = measure_command(FIRST_RELEASE, check, PYTHONPATH=str(release))
    old_properties = [
        f"--property={id}" for id in dict.fromkeys(cell["property"] for cell in read_results(folder / "out"))
    ]
    for (name, target), flags in zip(
        TARGET_RATIOS.items(), ([], old_properties, ["--effort=quick"]), strict=True
    ):
        ratio = measure_command(name, check + flags) / release_seconds
        print(f"  {ratio:.2f} times the first release's time (target: {target})")
        print_slowest(read_results(folder / "out"))
    print(f"{'importing and time_runtime_loading, on one core':44}{time_runtime_loading():7.1f} s")
    for argument in ("--help", "list"):
        measure_command(f"llm-conformance {argument}", [COMMAND, argument])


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
            case _:
                compare_with_first_release(Path(scratch))
