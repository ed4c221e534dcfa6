"""Time, memory and coverage of the sweep over every architecture. Further options go to `check`.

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

COMMAND = ["check", "tiny:all", "--property", "cache.prefix", "--effort", "quick"]


def largest_process(parent: psutil.Process) -> int:
    sizes = [0]
    with contextlib.suppress(psutil.Error):
        sizes += [process.memory_info().rss for process in [parent, *parent.children(recursive=True)]]
    return max(sizes)


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        program = Path(sys.executable).with_name("llm-conformance")
        started, peak = time.monotonic(), 0
        check = psutil.Popen([program, *COMMAND, "--out", out, *sys.argv[1:]], stdout=subprocess.DEVNULL)
        while check.poll() is None:
            peak = max(peak, largest_process(check))
            time.sleep(0.2)
        seconds = time.monotonic() - started
        results = json.loads(Path(out, "results.json").read_bytes())["results"]

    print(f"exit {check.returncode} after {seconds:.0f} s; the largest process held {peak >> 20} MB")
    types = defaultdict(list)
    for result in results:
        types[result["runtime"], result["status"]].append(result["model"].removeprefix("tiny:"))
    for (runtime, status), names in sorted(types.items()):
        print(f"{runtime} {status} {len(names)}", "" if status == "pass" else " ".join(names))


if __name__ == "__main__":
    main()
