"""Times building the scripted model and running a server suite, and checks that the seeds agree.

    python benchmarks/servers.py MODEL [RUNTIME...] [--suite tools] [--seeds N]

Each server is started and verified before timing begins. Restarts after a crash are included in the time.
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
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.search.check import StoredInput
from llm_conformance.harness.search.run_cache import RunCache

SERVERS = ("llama.cpp", "mlx-lm", "transformers", "ollama", "vllm")
STARTUP_PROPERTY = {"serve": "serve.usage", "tools": "tools.parse"}  # run first, to start the server


def time_scripted_build(model: str, folder: Path) -> float:
    """Uses an empty cache, so that the time includes rebuilding the profile's own files."""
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


def run_suite_with_seeds(model: str, runtime: str, suite: str, seeds: int, out: Path) -> bool:
    """Print the time for each seed, and return whether all seeds gave the same statuses."""
    options, seconds, statuses = Options((model,), (runtime,), (suite,), out=out), [], []
    with Session(options) as session:
        start = session.judge(Cell(model, runtime, STARTUP_PROPERTY[suite]), StoredInput("", None)).seconds
        for seed in range(seeds):
            session.options, session.run_cache = replace(options, seed=seed), RunCache()
            results = [session.judge(cell) for cell in plan_cells(options)]
            seconds.append(sum(result.seconds for result in results))
            statuses.append(" ".join(result.status for result in results))
            for finding in (f for result in results for f in result.findings if f.status == "fail"):
                print(f"  seed {seed}: {finding.ways} {finding.input!a} gives {finding.actual!a}")
    times = " ".join(f"{total:4.0f}" for total in seconds)
    print(f"{runtime:14}start {start:3.0f} s   by seed {times} s   {' | '.join(set(statuses))}", flush=True)
    return len(set(statuses)) == 1


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("runtimes", nargs="*", default=SERVERS)
    parser.add_argument("--suite", choices=STARTUP_PROPERTY, default="serve")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.suite == "serve":
            seconds = time_scripted_build(arguments.model, Path(scratch))
            print(f"The scripted {arguments.model} builds in {seconds:.1f} s", flush=True)
        stable = [
            run_suite_with_seeds(
                arguments.model, runtime, arguments.suite, arguments.seeds, Path(scratch, "out")
            )
            for runtime in arguments.runtimes
        ]
    return 0 if all(stable) else 1


if __name__ == "__main__":
    sys.exit(main())
