"""Times the scripted model's build and a suite on servers, and asks whether seeds give the same statuses.

    python benchmarks/servers.py MODEL [RUNTIME...] [--suite tools] [--seeds N]

Each server is started and proved before the clock runs. A restart after a fault that kills it is counted.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from llm_conformance.harness.options import Options
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.plan import plan
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.search.check import Pin
from llm_conformance.harness.search.run_cache import RunCache

SERVERS = ("llama.cpp", "mlx-lm", "transformers", "ollama", "vllm")
FIRST = {"serve": "serve.usage", "tools": "tools.parse"}  # the property by which a server is started


def build(model: str, folder: Path) -> float:
    """With an empty cache, so that a profile's own files are rebuilt too."""
    command = [
        Path(sys.executable).with_name("llm-conformance"),
        "scripted",
        model,
        "--out",
        folder / "model",
    ]
    environ, started = os.environ | {"LLM_CONFORMANCE_CACHE": str(folder / "cache")}, time.monotonic()
    subprocess.run(command, env=environ, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def judge(model: str, runtime: str, suite: str, seeds: int, out: Path) -> bool:
    options, seconds, statuses = Options((model,), (runtime,), (suite,), out=out), [], []
    with Session(options) as session:
        start = session.judge(Cell(model, runtime, FIRST[suite]), Pin("", None)).seconds
        for seed in range(seeds):
            session.options, session.run_cache = replace(options, seed=seed), RunCache()
            results = [session.judge(cell) for cell in plan(options)]
            seconds.append(sum(result.seconds for result in results))
            statuses.append(" ".join(result.status for result in results))
            for finding in (f for result in results for f in result.findings if f.status == "fail"):
                print(f"  seed {seed}: {finding.ways} {finding.input!a} gives {finding.actual!a}")
            for note in (note for result in results for note in result.notes if "were followed" in note):
                print(f"  seed {seed}: {note}")
    times = " ".join(f"{each:4.0f}" for each in seconds)
    print(f"{runtime:14}start {start:3.0f} s   by seed {times} s   {' | '.join(set(statuses))}", flush=True)
    return len(set(statuses)) == 1


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("runtimes", nargs="*", default=SERVERS)
    parser.add_argument("--suite", choices=FIRST, default="serve")
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.suite == "serve":
            print(
                f"The scripted {given.model} builds in {build(given.model, Path(scratch)):.1f} s", flush=True
            )
        stable = [
            judge(given.model, each, given.suite, given.seeds, Path(scratch, "out"))
            for each in given.runtimes
        ]
    return 0 if all(stable) else 1


if __name__ == "__main__":
    sys.exit(main())
