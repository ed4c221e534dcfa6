"""Holds a run's inputs and the oracle's answers in a temporary file for all runtimes."""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from llm_conformance.adapters.errors import CannotJudge

T = TypeVar("T")

LEAST_ROOM = 32 << 20


def require_room() -> None:
    """Runtimes save caches and tokenizers there too, and a full disk must not pass for their fault."""
    if shutil.disk_usage(tempfile.gettempdir()).free < LEAST_ROOM:
        raise out_of_room()


def out_of_room() -> CannotJudge:
    return CannotJudge(
        f"The temporary folder {tempfile.gettempdir()} is full or nearly so. "
        "Make room there, or set TMPDIR to another folder."
    )


class RunCache:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[Hashable, int] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._offsets

    def __getitem__(self, key: Hashable) -> Any:
        self._file.seek(self._offsets[key])
        return pickle.load(self._file)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        offset = self._file.seek(0, 2)
        pickle.dump(value, self._file)
        self._offsets[key] = offset

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key in self:
            return self[key]
        self[key] = value = compute()
        return value

    def close(self) -> None:
        with contextlib.suppress(OSError):  # what is still unwritten is of no more use
            self._file.close()
