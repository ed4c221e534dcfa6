"""`llm_conformance.check`: the command `check`, for a Python program."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from llm_conformance.harness.destinations import resolve_report_folder
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.merge import RESULTS_FILENAME, read_result_files
from llm_conformance.reports.results import Finding, Result, Status

__all__ = ["Finding", "Report", "Result", "Status", "UsageError", "check"]

PathLike = str | os.PathLike[str]
# A process of its own: the caller may hold a GPU and threads, or be a pytest run itself.
CLI_SUBPROCESS_COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from llm_conformance.harness.cli import main; raise SystemExit(main())",
]


@dataclass(frozen=True)
class Report:
    exit_code: int  # the command's: 0 passed, 1 failed, 2 could not be judged
    results: list[Result]  # one for each model, runtime and property
    text: str  # what the command prints
    out: Path  # where results.json, report.html and the repro bundles are

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def failures(self) -> list[Finding]:
        """The findings that are neither known nor warnings."""
        return [each for result in self.results for each in result.findings if each.status is Status.FAIL]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


def check(
    model: PathLike,
    *,
    runtimes: Sequence[str] = (),
    properties: Sequence[str] = (),
    base: PathLike | None = None,
    source: PathLike | None = None,
    gguf: PathLike | None = None,
    effort: Literal["quick", "default", "nightly"] = "default",
    seed: int | None = None,
    known: Sequence[PathLike] = (),
    baseline: PathLike | None = None,
    fix: PathLike | None = None,
    strict: bool = False,
    out: PathLike | None = None,
    flags: Sequence[str] = (),
) -> Report:
    """Judge a model. `flags` are further command-line flags. Raises UsageError on a bad argument."""
    single = {
        "base": base,
        "source": source,
        "gguf": gguf,
        "effort": effort,
        "seed": seed,
        "baseline": baseline,
        "fix": fix,
    }
    arguments = [f"--{name}={value}" for name, value in single.items() if value is not None]
    for name, values in {"runtime": runtimes, "property": properties, "known": known}.items():
        arguments += [f"--{name}={each}" for each in ([values] if isinstance(values, str) else values)]
    arguments += ["--strict", *flags] if strict else flags
    wanted = resolve_report_folder(out, [os.fspath(each) for each in (model, base, source) if each])
    with _lock_free_output_folder(wanted, wait=out is not None) as folder:
        done = subprocess.run(
            [*CLI_SUBPROCESS_COMMAND, "check", *arguments, f"--out={folder}", "--", os.fspath(model)],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            check=False,
        )
        if not done.stdout.strip():  # it ended before it printed a report
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise UsageError(last_line or f"The run exited with status {done.returncode}.")
        [run] = read_result_files([folder / RESULTS_FILENAME]).values()
    return Report(done.returncode, run.results, done.stdout, folder)


@contextmanager
def _lock_free_output_folder(out: Path, wait: bool) -> Iterator[Path]:
    """A folder that no other call uses meanwhile: `out` once it is free, or else OUT-2, OUT-3 and so on."""
    for number in itertools.count(1):
        folder = out if number == 1 else out.with_name(f"{out.name}-{number}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(folder / ".lock").acquire(blocking=wait)
        except Timeout:
            continue
        except OSError as error:
            raise UsageError(f"Cannot write to {folder}: {error.strerror or error}.") from error
        with held:
            yield folder
        return
