"""Times `pytest -m llama32` beside its floor, and the other speed targets. Run it on a quiet machine.

The floor is a bare loop that imports and loads each runtime once, and makes the very calls of the
default run. It draws no input, asks no oracle, compares nothing and writes nothing.
The `serve` suite is left out: servers.py times it.
"""

import contextlib
import gc
import json
import os
import random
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

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.plan import plan
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.workers import process, wire

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def measure(label: str, command: Sequence[Any]) -> float:
    """Print the wall time, and the peak of the memory that the command's processes hold together."""
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [run, *run.children(recursive=True)]))
            with contextlib.suppress(psutil.TimeoutExpired):
                run.wait(0.25)
    seconds = time.monotonic() - started
    print(f"{label:44}{seconds:7.1f} s{peak / 1e6:7.0f} MB   exit {run.returncode}", flush=True)
    return seconds


def record(folder: Path) -> None:
    """Make the default run, and write each runtime's requests to a file. This warms the caches too."""
    ask = process.Process.ask

    def recording(self: process.Process, method: str, patience: float, **arguments: Any) -> Any:
        reply = ask(self, method, patience, **arguments)  # a request that kills the worker is left out
        if method in ("load", "run", "call"):
            with (folder / self.name).open("ab") as log:
                log.write(wire.dumps([method, arguments]))
        return reply

    options = Options(models=("llama32",), out=folder / "out")
    with mock.patch.object(process.Process, "ask", recording), Session(options) as session:
        for cell in (each for each in plan(options) if not each.property.startswith("serve.")):
            session.keep_only(cell.runtime, "files")
            session.judge(cell)


def replay(log: Path) -> None:
    """Print the seconds that one runtime's recorded calls take, without the time to read them."""
    gc.set_threshold(50_000)  # as in a worker
    seconds, handles = 0.0, {}
    with log.open("rb") as lines, contextlib.ExitStack() as servers:
        for method, request in map(wire.loads, lines):
            started = time.monotonic()
            if method == "run":
                for value in request["inputs"]:
                    with contextlib.suppress(BaseException):
                        for function, takes_loaded, options in request["steps"]:
                            loaded = [handles[request["handle"]]] * takes_loaded
                            value = function(*loaded, value, **options)
            else:
                with contextlib.suppress(Exception):
                    loaded = request["function"](**request["arguments"])
                    if hasattr(request["function"], "__wrapped__"):
                        loaded = servers.enter_context(loaded)
                    handles[request.get("handle")] = loaded
            seconds += time.monotonic() - started
    print(f"\n{seconds}", flush=True)
    os._exit(0)  # a runtime's own threads must not hold up the benchmark


def floor(folder: Path) -> dict[str, float]:
    seconds = {}
    for name, module in installed_adapters().items():
        if (folder / name).exists():
            environ = process.ONE_CORE | os.environ | process.ENVIRON | dict(module.ADAPTER.environ)
            command = [sys.executable, __file__, "replay", folder / name, wire.TAG]
            done = subprocess.run(command, env=environ, capture_output=True, check=True)
            seconds[name] = float(done.stdout.split()[-1])
    return seconds


def results(out: Path) -> list[dict[str, Any]]:
    return json.loads((out / "results.json").read_bytes())["results"]


def print_where_time_goes(cells: list[dict[str, Any]], floors: dict[str, float]) -> None:
    for field in ("runtime", "property"):
        seconds = Counter[str]()
        for cell in cells:
            seconds[cell[field]] += cell["seconds"]
        for name, spent in seconds.most_common(10):
            print(f"  {name:42}{spent:7.1f} s" + (f"   floor {floors[name]:.1f} s" if name in floors else ""))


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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch), Path(scratch, "out")
        record(folder)
        floors = floor(folder)
        pytest = [BIN / "pytest", "-m", "llama32 and not serve", f"--out={out}"]
        whole, bare = measure("pytest -m llama32", pytest), sum(floors.values())
        print(f"{'the floor':44}{bare:7.1f} s   ratio {whole / bare:.2f}")
        print_where_time_goes(alone := results(out), floors)
        measure("pytest -m llama32 -n auto", [*pytest, "-n", "auto"])
        pairs = zip(alone, results(out), strict=True)
        print(
            "  cells that differ:",
            sum(one | {"seconds": 0} != other | {"seconds": 0} for one, other in pairs),
        )
        quick = [*pytest, "--effort=quick"]
        subprocess.run([*quick, "-n", "auto"], cwd=ROOT, stdout=subprocess.DEVNULL)  # warms its caches
        measure("pytest -m llama32 --effort quick", quick)
        measure("pytest -m llama32 --effort quick -n auto", [*quick, "-n", "auto"])
        for argument in ("--help", "list"):
            measure(f"llm-conformance {argument}", [BIN / "llm-conformance", argument])
        for factor in (1, 10):
            measure(
                f"generated examples times {factor}", [sys.executable, __file__, "scaled", str(factor), out]
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["replay", log, tag]:
            wire.TAG = tag
            replay(Path(log))
        case ["scaled", factor, out]:
            scaled(int(factor), Path(out))
        case _:
            main()
