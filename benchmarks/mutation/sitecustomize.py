"""Logs each line of the traced files when a cell first executes it.

Lines are written immediately, because workers are killed without a chance to flush.
"""

import mmap
import os
import sys
import threading
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

MAX_TRACED_CALLS = 3000  # per function and cell; tracing the millions of calls in a sweep would take hours

FOLDER = Path(os.environ["MUTANTS_TRACE"])
TRACED_FILES = set((FOLDER / "files").read_text().splitlines())
LOG = os.open(FOLDER / "log", os.O_WRONLY | os.O_APPEND)
CURRENT_CELL = mmap.mmap(os.open(FOLDER / "cell", os.O_RDWR), 1)
logged_lines: set[tuple[int, str, int]] = set()
calls = Counter[tuple[int, CodeType]]()


def on_line(frame: FrameType, *_: Any) -> Any:
    if (location := (CURRENT_CELL[0], frame.f_code.co_filename, frame.f_lineno)) not in logged_lines:
        logged_lines.add(location)
        os.write(LOG, "{}\t{}\t{}\n".format(*location).encode())
    return on_line


def on_call(frame: FrameType, *_: Any) -> Any:
    if frame.f_code.co_filename not in TRACED_FILES:
        return None
    calls[key := (CURRENT_CELL[0], frame.f_code)] += 1
    return on_line if calls[key] <= MAX_TRACED_CALLS else None


threading.settrace(on_call)
sys.settrace(on_call)
