"""Time, memory and coverage of the sweep over every architecture. Extra options are passed to `check`.

python benchmarks/cache_sweep.py [--no-known]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

SWEEP_ARGUMENTS = ["check", "tiny:all", "--property", "cache.prefix", "--effort", "quick"]


def largest_process_rss(parent: psutil.Process) -> int:
    sizes = [0]
    with contextlib.suppress(psutil.Error):
        sizes += [process.memory_info().rss for process in [parent, *parent.children(recursive=True)]]
    return max(sizes)


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("llm-conformance")
        started, peak = time.monotonic(), 0
        check = psutil.Popen(
            [program, *SWEEP_ARGUMENTS, "--out", out, *sys.argv[1:]], stdout=subprocess.DEVNULL
        )
        while check.poll() is None:
            peak = max(peak, largest_process_rss(check))
            time.sleep(0.2)
        seconds = time.monotonic() - started
        results = json.loads(Path(out, "results.json").read_bytes())["results"]

    print(f"exit {check.returncode} after {seconds:.0f} s; the largest process used {peak >> 20} MB")
    model_types = defaultdict(list)
    for result in results:
        model_types[result["runtime"], result["status"]].append(result["model"].removeprefix("tiny:"))
    for (runtime, status), names in sorted(model_types.items()):
        print(f"{runtime} {status} {len(names)}", "" if status == "pass" else " ".join(names))


if __name__ == "__main__":
    main()
