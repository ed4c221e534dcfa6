"""Runs a bundle's script as its reader would: from a copy, in a process of its own."""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llm_conformance.harness.repro import make_model, script
from llm_conformance.reports.merge import MADE

# However the harness ends, its end of the pipe closes, and the script dies with any server of its own.
WITH_LIFELINE = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it took too long
    output: str

    @property
    def reproduced(self) -> bool:
        return self.status == 1


def run_script(
    files: Mapping[str, bytes],
    python: Path,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    seconds: float,
) -> Outcome:
    # A copy, so that what make_model.py builds never lands in a folder that may be published.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _unpack(files, folder)
        if make_model.NAME in files and not arguments:
            # Its packages are ours, which the runtime's interpreter may lack.
            recipe = tuple(item for item in files.items() if item[0] != script.NAME)
            if (made := _made(recipe, seconds)).is_dir():
                (folder / MADE).symlink_to(made)
        return _run([str(python), script.NAME, *arguments], folder, environ, seconds)


@cache
def _made(files: tuple[tuple[str, bytes], ...], seconds: float) -> Path:
    """The many bundles of one model share one run of their make_model.py."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _unpack(dict(files), folder)
    _run([sys.executable, make_model.NAME], folder, {}, seconds)
    return folder / MADE


def _unpack(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _run(command: list[str], folder: Path, environ: Mapping[str, str], seconds: float) -> Outcome:
    inherited = {name: value for name, value in os.environ.items() if name not in ("UV", "PYTHONSAFEPATH")}
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            ["/bin/sh", "-c", WITH_LIFELINE, "sh", *command],
            cwd=folder,
            env=inherited | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **environ},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            status = process.returncode
        log.seek(0)
        return Outcome(status, log.read().decode(errors="replace").replace(str(folder.resolve()), "."))
