"""Prints the nightly matrix as JSON: one job for each tox environment, platform and shard."""

import json
import subprocess
import sys

# Chosen so that no job takes more than 2 hours on 2 cores.
SHARDS = {"mlx_lm": 12, "transformers": 6}
LINUX_ONLY = ("exllamav2", "exllamav3", "ollama", "vllm", "litellm")


def jobs() -> list[dict[str, str | int]]:
    listing = [sys.executable, "-m", "tox", "list", "--no-desc"]
    matrix: list[dict[str, str | int]] = []
    for environment in subprocess.check_output(listing, text=True).split():
        runtime = environment.rpartition("-")[0]
        shards = SHARDS.get(runtime, 1)
        systems = ["ubuntu-latest"]
        if runtime not in LINUX_ONLY:
            systems.append("macos-latest")  # Apple silicon
        for system in systems:
            job = {"os": system, "environment": environment, "runtime": runtime}
            matrix += [{**job, "shard": shard, "shards": shards} for shard in range(1, shards + 1)]
    return matrix


if __name__ == "__main__":
    print(json.dumps(jobs()))
