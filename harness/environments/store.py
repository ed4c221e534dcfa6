"""The folders, inside the cache folder, that hold installed releases."""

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
from llm_conformance.fixtures.assets import cache_folder, explain_cache_write_errors

INSTALL_RECORD_FILENAME = "environment.json"  # written last, so a folder without it is an interrupted install
DEFAULT_RELEASE_MARKER_FILENAME = (
    "default"  # written by `install`: runs that name no version may use this release
)


class NotInstallable(CannotJudge):
    """The release exists, but installing it failed."""


@dataclass(frozen=True)
class InstalledRelease:
    folder: Path
    runtime: str
    version: str
    host_environment_hash: (
        str  # fingerprint of the interpreter and packages that it shares with the main environment
    )
    size: int  # in bytes, not counting shared packages

    @property
    def is_default(self) -> bool:
        return (self.folder / DEFAULT_RELEASE_MARKER_FILENAME).exists()

    def make_default(self) -> None:
        with explain_cache_write_errors():
            (self.folder / DEFAULT_RELEASE_MARKER_FILENAME).touch()


def environments_folder() -> Path:
    return cache_folder().absolute() / "environments"


def list_installed_releases() -> list[InstalledRelease]:
    """Every completed install, sorted by runtime and then from old to new."""
    found = [
        _read_install_record(record.parent)
        for record in environments_folder().glob(f"*/{INSTALL_RECORD_FILENAME}")
    ]
    return sorted(found, key=lambda entry: (entry.runtime, Version(entry.version)))


def _read_install_record(folder: Path) -> InstalledRelease:
    record = json.loads((folder / INSTALL_RECORD_FILENAME).read_bytes())
    return InstalledRelease(folder, record["runtime"], record["version"], record["host"], record["size"])


def install_release_unless_present(
    runtime: str, version: str, host: str, install: Callable[[Path], None]
) -> InstalledRelease:
    """Call `install(folder)` unless an earlier call completed. A file lock serializes concurrent runs.

    A virtual environment cannot be moved, so it is built in place instead of being renamed when complete.
    """
    folder = environments_folder() / "-".join(filter(None, [runtime, version, host]))
    with explain_cache_write_errors():
        environments_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / INSTALL_RECORD_FILENAME).exists():
                print(f"Installing {runtime} {version} in {folder}", file=sys.stderr, flush=True)
                _install_and_record(
                    folder, install, {"format": 1, "runtime": runtime, "version": version, "host": host}
                )
    return _read_install_record(folder)


def _install_and_record(folder: Path, install: Callable[[Path], None], record: dict[str, object]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        install(folder)
        temporary = folder / f"{INSTALL_RECORD_FILENAME}.part"
        temporary.write_text(json.dumps(record | {"size": _folder_size(folder)}))
        temporary.rename(folder / INSTALL_RECORD_FILENAME)
    except NotInstallable as error:
        raise NotInstallable(
            f"{record['runtime']} {record['version']} could not be installed. {error}"
        ) from None
    finally:
        if not (folder / INSTALL_RECORD_FILENAME).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _folder_size(folder: Path) -> int:
    return sum(os.lstat(f"{top}/{name}").st_size for top, _, names in os.walk(folder) for name in names)


def run_installer(command: Sequence[str | Path], cwd: Path | None = None) -> str:
    """Returns the command's stdout. If it fails, raises NotInstallable with the end of its error output."""
    process = subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        error_output = " ".join((process.stderr or process.stdout).split())[-600:]
        raise NotInstallable(f"{Path(command[0]).name} failed: {error_output}")
    return process.stdout
