"""Time and memory of `source.weights` on two checkpoints of 16 GB, beside the time to read them.

    python benchmarks/source.py

Both have Llama 3 8B's shapes and the same random values. It needs 32 GB of temporary space.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
from files import measure_check, write_model

MAX_TIME_RATIO, MAX_MEGABYTES = 2, 2000
BLOCK_BYTES = 1 << 24


def fill_with_values(checkpoint: Path) -> None:
    values = numpy.random.default_rng(0).standard_normal(BLOCK_BYTES // 2, "float32")
    block, size = (values.view("u4") >> 16).astype("<u2").tobytes(), checkpoint.stat().st_size
    with checkpoint.open("r+b") as file:
        for start in range(file.seek(8 + int.from_bytes(file.read(8), "little")), size, BLOCK_BYTES):
            file.write(block[: size - start])


def drop_from_page_cache(checkpoints: list[Path]) -> None:
    for checkpoint in checkpoints:
        with checkpoint.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(checkpoints: list[Path]) -> float:
    started, buffer = time.monotonic(), bytearray(BLOCK_BYTES)
    for checkpoint in checkpoints:
        with checkpoint.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.monotonic() - started


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        model, source = Path(scratch, "model"), Path(scratch, "source")
        checkpoints = [model / "model.safetensors", source / "model.safetensors"]
        for checkpoint in checkpoints:
            write_model(checkpoint.parent, 32)
            fill_with_values(checkpoint)
        drop_from_page_cache(checkpoints)
        reading = seconds_to_read(checkpoints)
        drop_from_page_cache(checkpoints)
        flags = ("--runtime=files", "--property=source.weights", f"--source={source}")
        wall, cpu, memory = measure_check(model, *flags)
    print(f"{wall:.0f} s, {cpu:.0f} s of CPU, {memory:.0f} MB. Reading the files takes {reading:.0f} s.")
    return 0 if wall <= MAX_TIME_RATIO * reading and memory <= MAX_MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
