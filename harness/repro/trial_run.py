"""Runs a bundle's script as its reader would: from a copy, in a process of its own."""

import atexit
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.repro import make_model, script
from llm_conformance.reports.merge import MADE

# However the harness ends, its end of the pipe closes, and the script dies with any server of its own.
WITH_LIFELINE = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'
UNCAUGHT = re.compile(r'repro\.py", line \d+, in <module>\n(?:[ \t].*\n)*(?:[\w<>]+\.)*(\w.*)')
WORDS = 4  # of an exception's type and message, which tell it from another
SIGNS_IN_OUTPUT = {"crash": rf"{script.ENDED} -?[1-9]", "hang": r"Timeout \(\d+:"}
SIGNS_IN_EXCEPTION = {"crash": r"^(Connection|RemoteDisconnected|BrokenPipe)", "hang": r"^(Timeout|timeout)"}


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it took too long
    output: str

    @property
    def uncaught(self) -> str | None:
        """The exception that ended the script, without its module. A server's log may hold others."""
        found = UNCAUGHT.findall(self.output)
        return found[-1] if found else None

    def shows(self, raised: Raised | None) -> bool:
        """Whether it ended on the fault: this exception, or else a wrong value. Any crash exits 1 too."""
        if self.status != 1:
            return False
        if raised is None:
            return self.uncaught is None and "actual:" in self.output
        if raised.type in Raised.FATAL:
            signs = SIGNS_IN_EXCEPTION if self.uncaught else SIGNS_IN_OUTPUT
            return re.search(signs[raised.type], self.uncaught or self.output) is not None
        return _words(self.uncaught or "")[:WORDS] == _words(str(raised).partition("\n")[0])[:WORDS]


def _words(message: str) -> list[str]:
    """Paths, addresses and sizes differ from run to run, and a script may have escaped the message."""
    escaped = message.encode("unicode_escape").decode()
    return re.findall(r"\b[A-Za-z]+\b", re.sub(r"\S*/\S*", "", escaped))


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
