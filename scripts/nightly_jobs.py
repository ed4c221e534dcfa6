"""Prints the jobs of the nightly matrix as JSON: each tox environment, on each platform, in its shards."""

import json
import subprocess
import sys

# No job may need over 2 hours on 2 cores. docs/nightly.md has the measures.
SHARDS = {"mlx_lm": 12, "transformers": 6}
LINUX_ONLY = ("exllamav2", "exllamav3", "ollama", "vllm")


def jobs() -> list[dict[str, str | int]]:
    listing = [sys.executable, "-m", "tox", "list", "--no-desc"]
    found: list[dict[str, str | int]] = []
    for environment in subprocess.check_output(listing, text=True).split():
        runtime = environment.rpartition("-")[0]
        shards = SHARDS.get(runtime, 1)
        for system in ["ubuntu-latest"] + ["macos-latest"] * (runtime not in LINUX_ONLY):  # Apple silicon
            job = {"os": system, "environment": environment, "runtime": runtime}
            found += [{**job, "shard": shard, "shards": shards} for shard in range(1, shards + 1)]
    return found


if __name__ == "__main__":
    print(json.dumps(jobs()))
