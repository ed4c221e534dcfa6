"""Time and memory of `check --runtime files` on checkpoints of 16 and 160 GB.

    python benchmarks/files.py [RUNS]

The checkpoints are sparse files with Llama 3 8B's shapes, once with its number of layers and once with
about ten times as many. The tokenizer is llama32's. Only the rows that the checks compare hold values.
"""

import json
import math
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy
import psutil

from llm_conformance.adapters.files.rows import ROWS_SAMPLED_FOR_STATISTICS
from llm_conformance.fixtures.formats.layers import layer_shapes
from llm_conformance.fixtures.profiles import PROFILES, profile_model

MAX_SECONDS, MAX_MEGABYTES = 5, 500
VOCAB_SIZE, HIDDEN_SIZE, ORDINARY_TOKEN_COUNT = 128_256, 4096, 128_000
CONFIG_SIZES = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 14336,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
EMBEDDING_MATRICES = ("model.embed_tokens.weight", "lm_head.weight")


def write_model(folder: Path, layers: int) -> int:
    """Write the model to `folder`, and return the size of its checkpoint in bytes."""
    shutil.copytree(profile_model("llama32").folder.path, folder)
    config = PROFILES["llama32"]["config"] | CONFIG_SIZES | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return write_sparse_checkpoint(
        folder, config, EMBEDDING_MATRICES, ORDINARY_TOKEN_COUNT, range(ORDINARY_TOKEN_COUNT, VOCAB_SIZE)
    )


def write_sparse_checkpoint(
    folder: Path, config: dict, matrices: Sequence[str], ordinary_count: int, added_rows: Sequence[int]
) -> int:
    """Write model.safetensors as a sparse file, and return its size in bytes.

    In each of `matrices`, only the added tokens' rows and a sample of the ordinary rows hold values.
    """
    width = config["hidden_size"]
    shapes = {name: [config["vocab_size"], width] for name in matrices} | {"model.norm.weight": [width]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes(config).items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header_json, rng = json.dumps(header).encode(), numpy.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        data_start = file.write(len(header_json).to_bytes(8, "little") + header_json)
        for name in matrices:
            for row in [
                *range(0, ordinary_count, math.ceil(ordinary_count / ROWS_SAMPLED_FOR_STATISTICS)),
                *added_rows,
            ]:
                file.seek(data_start + header[name]["data_offsets"][0] + 2 * width * row)
                file.write((rng.standard_normal(width, "float32").view("u4") >> 16).astype("<u2"))
        return file.truncate(data_start + end)


def measure_check(model: Path, *flags: str, expected_status: int = 0) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and the peak of the summed resident memory of all processes in MB."""
    program = Path(sys.executable).with_name("llm-conformance")
    command = [program, "check", model, *flags, f"--out={model}-report"]
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None:
        try:
            peak = max(
                peak, sum(process.memory_info().rss for process in [run, *run.children(recursive=True)])
            )
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.03)
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if run.returncode != expected_status:
        sys.exit(f"`llm-conformance check` exited with status {run.returncode}, expected {expected_status}.")
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak / 1e6


def main(runs: int = 3) -> int:
    within_limits = True
    for layers in (32, 362):
        with tempfile.TemporaryDirectory() as scratch:
            size = write_model(Path(scratch, "model"), layers)
            samples = [measure_check(Path(scratch, "model"), "--runtime=files") for _ in range(runs)]
        wall, cpu, memory = map(statistics.median, zip(*samples, strict=True))
        print(f"{size / 1e9:4.0f} GB: {wall:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MB (median of {runs})")
        within_limits &= wall <= MAX_SECONDS and memory <= MAX_MEGABYTES
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
