"""Time and memory that `check` takes to reject a model that exceeds a size limit.

python benchmarks/limits.py
"""

import json
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from files import MAX_MEGABYTES, MAX_SECONDS, measure_check

from llm_conformance.fixtures.profiles import profile_model


def write_gguf(folder: Path, keys: int, entries: int, size: int) -> Path:
    """A GGUF with only metadata: `keys` arrays, each of `entries` strings of `size` bytes."""
    with (folder / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, keys))
        for key in range(keys):
            file.write(struct.pack("<Q8sIIQ", 8, b"key%05d" % key, 9, 8, entries))
            file.write((struct.pack("<Q", size) + b"a" * size) * entries)
    return folder / "model.gguf"


def write_huge_vocabulary(folder: Path) -> Path:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {f"word{id}": id for id in range(128_256, 2_000_001)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_huge_window_pattern(folder: Path) -> Path:
    (folder / "config.json").write_text('{"model_type": "gemma3_text", "sliding_window_pattern": 10000}')
    return folder


OVERSIZED_MODELS: dict[str, Callable[[Path], Path]] = {
    "A GGUF with 300 MB of metadata, in short strings": lambda folder: write_gguf(folder, 30, 1_000_000, 2),
    "A GGUF with 300 MB of metadata, in long strings": lambda folder: write_gguf(folder, 30, 10, 1 << 20),
    "A vocabulary of 2,000,001 tokens": write_huge_vocabulary,
    "`sliding_window_pattern` 10000": write_huge_window_pattern,
}


def main() -> int:
    within_limits = True
    for name, write in OVERSIZED_MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(profile_model("llama32").folder.path, Path(scratch, "model"))
            wall, _, memory = measure_check(write(folder), expected_status=2)
        print(f"| {name} | {wall:.1f} s | {memory:.0f} MB |")
        within_limits &= wall <= MAX_SECONDS and memory <= MAX_MEGABYTES
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
