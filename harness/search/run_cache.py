"""Keeps a run's inputs and the oracle's outputs in a temporary file, to reuse them for every runtime."""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from llm_conformance.adapters.errors import CannotJudge

CachedValue = TypeVar("CachedValue")

MIN_FREE_TEMP_BYTES = 32 << 20


def raise_if_temp_folder_full() -> None:
    """Runtimes also write to the temporary folder, and a full disk must not be reported as their fault."""
    if shutil.disk_usage(tempfile.gettempdir()).free < MIN_FREE_TEMP_BYTES:
        raise temp_folder_full_error()


def temp_folder_full_error() -> CannotJudge:
    return CannotJudge(
        f"The temporary folder {tempfile.gettempdir()} is full or nearly full. "
        "Free some space there, or set TMPDIR to another folder."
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

    def get_or_compute(self, key: Hashable, compute: Callable[[], CachedValue]) -> CachedValue:
        if key in self:
            return self[key]
        self[key] = value = compute()
        return value

    def close(self) -> None:
        with contextlib.suppress(OSError):  # unflushed data is no longer needed
            self._file.close()
