"""Times `check llama32` beside the first release's, and beside what the runtimes take to import and load.

Run it on a quiet machine, from a clone that has that commit. With `scaling`, it times a larger search.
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
from llm_conformance.adapters.registry import usual_runtimes
from llm_conformance.adapters.roles import Server, Tokenizer, Twin
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.plan import plan
from llm_conformance.harness.run.session import Session

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(sys.executable).with_name("llm-conformance")
RELEASE = "79ac62f"
AIMS = {"default": 1.25, "the release's properties": 0.75, "quick": 0.5}


def measure(label: str, command: Sequence[Any], **environ: str) -> float:
    """Print the wall time, and the peak of the memory that the command's processes hold together."""
    started, peak = time.monotonic(), 0
    with psutil.Popen(
        command, env=os.environ | environ, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children(recursive=True)]))
            with contextlib.suppress(psutil.TimeoutExpired):
                run.wait(0.25)
    seconds = time.monotonic() - started
    print(f"{label:44}{seconds:7.1f} s{peak / 1e6:7.0f} MB   exit {run.returncode}", flush=True)
    return seconds


def unpack_release(folder: Path) -> None:
    """So that with this folder on PYTHONPATH, the command is the release's."""
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    (folder / "tree").mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder / "tree", check=True)
    for package in ("adapters", "fixtures", "harness", "reports", "suites"):
        shutil.copytree(folder / "tree" / package, folder / "llm_conformance" / package)


def loading() -> float:
    """Each runtime imports and loads its tokenizer and twin, and starts its server, one after another."""
    started = time.monotonic()
    with Session(Options()) as session:
        for name in usual_runtimes():
            session.keep_only(name)
            for kind in (Tokenizer, Twin, Server):
                with contextlib.suppress(Missing, Unsupported):
                    session.runtime(name).open(session.model("llama32"), kind)
    return time.monotonic() - started


def results(out: Path) -> list[dict[str, Any]]:
    return json.loads((out / "results.json").read_bytes())["results"]


def print_where_time_goes(cells: list[dict[str, Any]]) -> None:
    for field in ("runtime", "property"):
        seconds = Counter[str]()
        for cell in cells:
            seconds[cell[field]] += cell["seconds"]
        print("  " + ", ".join(f"{name} {spent:.0f} s" for name, spent in seconds.most_common(10)))


def scaled(factor: int, out: Path) -> None:
    """Properties that search, on one runtime, with `factor` times the generated examples."""
    properties = ("roundtrip.text", "agreement.decode", "special.stable", "chat", "cache")
    seed = random.randrange(1 << 31)  # one whose inputs are not in the cache
    options = Options(("llama32",), ("transformers",), properties, seed=seed, out=out)
    with (
        mock.patch.object(Effort, "scale", lambda _, examples: factor * examples),
        Session(options) as session,
    ):
        for cell in plan(options):
            session.judge(cell)


def compare(folder: Path) -> None:
    unpack_release(release := folder / "release")
    check = [COMMAND, "check", "llama32", f"--out={folder / 'out'}"]
    # These draw the inputs and build the files that the timed runs find in the cache.
    few = ["--runtime=tokenizers", "--runtime=llama.cpp"]
    measure("a first run, to fill the caches", check)
    for flags, path in ((few, release), ([*few, "--effort=quick"], "")):
        subprocess.run(check + flags, env=os.environ | {"PYTHONPATH": str(path)}, capture_output=True)
    before = measure(RELEASE, check, PYTHONPATH=str(release))
    old = [f"--property={id}" for id in dict.fromkeys(cell["property"] for cell in results(folder / "out"))]
    for (name, aim), flags in zip(AIMS.items(), ([], old, ["--effort=quick"]), strict=True):
        print(f"  {measure(name, check + flags) / before:.2f} times the release, and the aim is {aim}")
        print_where_time_goes(results(folder / "out"))
    print(f"{'importing and loading, on one core':44}{loading():7.1f} s")
    for argument in ("--help", "list"):
        measure(f"llm-conformance {argument}", [COMMAND, argument])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["scaled", factor]:
                scaled(int(factor), Path(scratch))
            case ["scaling"]:
                for factor in ("1", "10"):
                    measure(
                        f"generated examples times {factor}", [sys.executable, __file__, "scaled", factor]
                    )
            case _:
                compare(Path(scratch))
