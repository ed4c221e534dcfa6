"""Time and memory that `check` takes to refuse a model past a limit.

python benchmarks/limits.py
"""

import json
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from files import MEGABYTES, SECONDS, measure

from llm_conformance.fixtures.profiles import profile_model


def write_gguf(folder: Path, keys: int, entries: int, size: int) -> Path:
    """Metadata alone: `keys` lists of `entries` texts of `size` bytes."""
    with (folder / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, keys))
        for key in range(keys):
            file.write(struct.pack("<Q8sIIQ", 8, b"key%05d" % key, 9, 8, entries))
            file.write((struct.pack("<Q", size) + b"a" * size) * entries)
    return folder / "model.gguf"


def write_vocabulary(folder: Path) -> Path:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {f"word{id}": id for id in range(128_256, 2_000_001)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_pattern(folder: Path) -> Path:
    (folder / "config.json").write_text('{"model_type": "gemma3_text", "sliding_window_pattern": 10000}')
    return folder


MODELS: dict[str, Callable[[Path], Path]] = {
    "A GGUF with 300 MB of metadata, in short texts": lambda folder: write_gguf(folder, 30, 1_000_000, 2),
    "The same in long texts": lambda folder: write_gguf(folder, 30, 10, 1 << 20),
    "A vocabulary of 2,000,001": write_vocabulary,
    "`sliding_window_pattern` 10000": write_pattern,
}


def main() -> int:
    within = True
    for name, write in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(profile_model("llama32").folder.path, Path(scratch, "model"))
            wall, _, memory = measure(write(folder), status=2)
        print(f"| {name} | {wall:.1f} s | {memory:.0f} MB |")
        within &= wall <= SECONDS and memory <= MEGABYTES
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
