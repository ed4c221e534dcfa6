"""Logs each line of some files as it first runs in a cell. Workers get killed, so it cannot wait."""

import mmap
import os
import sys
import threading
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

MOST_CALLS = 3000  # of one function in one cell. Tracing a sweep's millions would take hours

FOLDER = Path(os.environ["MUTANTS_TRACE"])
FILES = set((FOLDER / "files").read_text().splitlines())
LOG = os.open(FOLDER / "log", os.O_WRONLY | os.O_APPEND)
CELL = mmap.mmap(os.open(FOLDER / "cell", os.O_RDWR), 1)
seen: set[tuple[int, str, int]] = set()
calls = Counter[tuple[int, CodeType]]()


def on_line(frame: FrameType, *_: Any) -> Any:
    if (place := (CELL[0], frame.f_code.co_filename, frame.f_lineno)) not in seen:
        seen.add(place)
        os.write(LOG, "{}\t{}\t{}\n".format(*place).encode())
    return on_line


def on_call(frame: FrameType, *_: Any) -> Any:
    if frame.f_code.co_filename not in FILES:
        return None
    calls[key := (CELL[0], frame.f_code)] += 1
    return on_line if calls[key] <= MOST_CALLS else None


threading.settrace(on_call)
sys.settrace(on_call)
