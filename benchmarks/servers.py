"""Times the scripted model's build and the `serve` suite, and asks whether five seeds give the same statuses.

    python benchmarks/servers.py MODEL [RUNTIME...]

Each server is started and proved before the clock runs. A restart after a fault that kills it is counted.
"""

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
SEEDS = range(5)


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


def judge(model: str, runtime: str, out: Path) -> bool:
    options, seconds, statuses = Options((model,), (runtime,), ("serve",), out=out), [], []
    with Session(options) as session:
        start = session.judge(Cell(model, runtime, "serve.usage"), Pin("", None)).seconds
        for seed in SEEDS:
            session.options, session.run_cache = replace(options, seed=seed), RunCache()
            results = [session.judge(cell) for cell in plan(options)]
            seconds.append(sum(result.seconds for result in results))
            statuses.append(" ".join(result.status for result in results))
            for finding in (f for result in results for f in result.findings if f.status == "fail"):
                print(f"  seed {seed}: {finding.ways} {finding.input!a} gives {finding.actual!a}")
    times = " ".join(f"{each:4.0f}" for each in seconds)
    print(f"{runtime:14}start {start:3.0f} s   by seed {times} s   {' | '.join(set(statuses))}", flush=True)
    return len(set(statuses)) == 1


def main(model: str, *runtimes: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        print(f"The scripted {model} builds in {build(model, Path(scratch)):.1f} s", flush=True)
        stable = [judge(model, runtime, Path(scratch, "out")) for runtime in runtimes or SERVERS]
    return 0 if all(stable) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
