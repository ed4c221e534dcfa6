"""Runs a bundle's script as a user would: from a copy of the bundle, in a separate process."""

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
from llm_conformance.reports.merge import BUILT_MODEL_SUBFOLDER

# When the harness exits for any reason, its end of the pipe closes, and this kills the script along with any
# server that it started.
KILL_ON_PARENT_EXIT = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'
UNCAUGHT_EXCEPTION = re.compile(r'repro\.py", line \d+, in <module>\n(?:[ \t].*\n)*(?:[\w<>]+\.)*(\w.*)')
NOT_READ_BY_MAKE_MODEL = (script.FILE_NAME, "serve.sh", "request.sh", "case.json", "evidence.txt")
COMPARED_WORDS = 4  # two exceptions count as the same if this many leading words agree
FATAL_OUTPUT_PATTERNS = {"crash": rf"{script.CHILD_EXIT_MESSAGE} -?[1-9]", "hang": r"Timeout \(\d+:"}
FATAL_EXCEPTION_PATTERNS = {
    "crash": r"^(Connection|RemoteDisconnected|BrokenPipe)",
    "hang": r"^(Timeout|timeout)",
}

# How a server's script reports a request that failed, by what our own client said about it.
SERVER_ERROR = re.compile(r"^actual: +((?:HTTP \d|no response|the server exited).*)", re.MULTILINE)
SERVER_ERROR_PATTERNS = {
    r"\w+: HTTP (\d+)": r"HTTP \1",
    r"ServerError: the stream (has an error event|breaks off)": "HTTP 200",
    r"crash: |ServerError: the connection closed": (
        "no response .(Remote|ConnectionReset|BrokenPipe|Incomplete)|the server exited"
    ),
    r"hang: ": "no response .[Tt]imeout",
    r"RuntimeError: the server exited": "the server exited",
}


@dataclass(frozen=True)
class ScriptRun:
    status: int | None  # the exit status, or None after a timeout
    output: str

    @property
    def uncaught_exception(self) -> str | None:
        """The exception that ended the script, without its module. Those in a server's log are ignored."""
        found = UNCAUGHT_EXCEPTION.findall(self.output)
        return found[-1] if found else None

    def reproduces(self, raised: Raised | None) -> bool:
        """Whether the script failed with this exception, or with a wrong value if `raised` is None.

        Exit status 1 is not enough, since any other exception gives it too.
        """
        if self.status != 1:
            return False
        if not self.uncaught_exception and (server_error := SERVER_ERROR.search(self.output)):
            pattern = raised and server_error_pattern(raised)
            return bool(pattern and re.match(pattern, server_error[1]))
        if raised is None:
            return self.uncaught_exception is None and "actual:" in self.output
        if raised.type in Raised.CRASH_AND_HANG_TYPES:
            patterns = FATAL_EXCEPTION_PATTERNS if self.uncaught_exception else FATAL_OUTPUT_PATTERNS
            return re.search(patterns[raised.type], self.uncaught_exception or self.output) is not None
        original_words = stable_words(str(raised).partition("\n")[0])
        script_words = stable_words(self.uncaught_exception or "")
        return script_words[:COMPARED_WORDS] == original_words[:COMPARED_WORDS]


def server_error_pattern(raised: Raised) -> str | None:
    """What a server's script prints for this error. None if only our own client can detect it."""
    for error, printed in SERVER_ERROR_PATTERNS.items():
        if match := re.match(error, str(raised)):
            return match.expand(printed)
    return None


def stable_words(message: str) -> list[str]:
    """The message's words without paths and numbers, which vary between runs. Escaped as a script would."""
    escaped = message.encode("unicode_escape").decode()
    return re.findall(r"\b[A-Za-z]+\b", re.sub(r"\S*/\S*", "", escaped))


def run_script(
    files: Mapping[str, bytes],
    python: Path,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    seconds: float,
) -> ScriptRun:
    # Run a copy, so that the files which make_model.py builds never end up in a published folder.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_files(files, folder)
        if make_model.FILE_NAME in files:
            # make_model.py needs our packages, which the runtime's interpreter may lack.
            builder_files = tuple(item for item in files.items() if item[0] not in NOT_READ_BY_MAKE_MODEL)
            if (built := _build_model_once(builder_files, tuple(arguments), seconds)).is_dir():
                (folder / BUILT_MODEL_SUBFOLDER).symlink_to(built)
        return _run_process([str(python), script.FILE_NAME, *arguments], folder, environ, seconds)


@cache
def _build_model_once(
    files: tuple[tuple[str, bytes], ...], arguments: tuple[str, ...], seconds: float
) -> Path:
    """All bundles with the same make_model.py share one run of it."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    _write_files(dict(files), folder)
    _run_process([sys.executable, make_model.FILE_NAME, *arguments], folder, {}, seconds)
    return folder / BUILT_MODEL_SUBFOLDER


def _write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _run_process(command: list[str], folder: Path, environ: Mapping[str, str], seconds: float) -> ScriptRun:
    inherited = {name: value for name, value in os.environ.items() if name not in ("UV", "PYTHONSAFEPATH")}
    # A program that was installed beside this package is found as if its environment were active.
    inherited["PATH"] = os.pathsep.join([inherited.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            ["/bin/sh", "-c", KILL_ON_PARENT_EXIT, "sh", *command],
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
        return ScriptRun(status, log.read().decode(errors="replace").replace(str(folder.resolve()), "."))
