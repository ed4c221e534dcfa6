"""The folders that hold installed releases."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from llm_conformance.adapters.errors import CannotJudge
from llm_conformance.fixtures.assets import cache_folder, writing_to_cache

RECORD = "environment.json"  # written last: a folder without it is an interrupted install
DEFAULT = "default"  # left by `install`: a run may take this release without being asked for it


class NotInstallable(CannotJudge):
    """The release exists, and its installer failed."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    runtime: str
    version: str
    host: str  # stands for all that it borrows from the environment that made it
    size: int  # bytes, without what it borrows

    @property
    def is_default(self) -> bool:
        return (self.folder / DEFAULT).exists()

    def make_default(self) -> None:
        with writing_to_cache():
            (self.folder / DEFAULT).touch()


def root() -> Path:
    return cache_folder().absolute() / "environments"


def entries() -> list[Entry]:
    """Every finished install, by runtime and then from old to new."""
    found = [_read(record.parent) for record in root().glob(f"*/{RECORD}")]
    return sorted(found, key=lambda entry: (entry.runtime, Version(entry.version)))


def _read(folder: Path) -> Entry:
    record = json.loads((folder / RECORD).read_bytes())
    return Entry(folder, record["runtime"], record["version"], record["host"], record["size"])


def ensure(runtime: str, version: str, host: str, install: Callable[[Path], None]) -> Entry:
    """Call `install(folder)` unless an earlier call finished. Runs that ask at once take turns.

    Environments cannot be moved, so one is built in its place and not renamed into it.
    """
    folder = root() / "-".join(filter(None, [runtime, version, host]))
    with writing_to_cache():
        root().mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / RECORD).exists():
                print(f"Installing {runtime} {version} in {folder}", file=sys.stderr, flush=True)
                _build(folder, install, {"format": 1, "runtime": runtime, "version": version, "host": host})
    return _read(folder)


def _build(folder: Path, install: Callable[[Path], None], record: dict[str, object]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        install(folder)
        draft = folder / f"{RECORD}.part"
        draft.write_text(json.dumps(record | {"size": _size(folder)}))
        draft.rename(folder / RECORD)
    except NotInstallable as error:
        raise NotInstallable(f"{record['runtime']} {record['version']} does not install. {error}") from None
    finally:
        if not (folder / RECORD).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _size(folder: Path) -> int:
    return sum(os.lstat(f"{top}/{name}").st_size for top, _, names in os.walk(folder) for name in names)


def run_installer(command: Sequence[str | Path], cwd: Path | None = None) -> str:
    """What the command printed. Raises NotInstallable with the end of its complaint."""
    done = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        complaint = " ".join((done.stderr or done.stdout).split())[-600:]
        raise NotInstallable(f"{Path(command[0]).name} says: {complaint}")
    return done.stdout
