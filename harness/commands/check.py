"""`llm-conformance check`: the installed suites under pytest, with our output in place of pytest's."""

import argparse
import contextlib
import os
import sys
from typing import Any
from unittest import mock

from llm_conformance.harness import options

MAX_PROCESSES = 16  # each can grow to a gigabyte
SHARED_PAIR_FLAGS = ["-p", "xdist.plugin", "-n", "2", "--dist=worksteal"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="+", metavar="MODEL", help="a profile, a folder, a hub id, a .gguf file or tiny:ARCH"
    )
    options.add_arguments(parser.add_argument)
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also exit with 1 on warnings, known faults, and known faults that no longer occur",
    )
    parser.add_argument(
        "--verbose",
        "-v",
        action="store_true",
        help="also print the status of every check, why checks were skipped, and entries for --known",
    )
    parser.add_argument(
        "--jobs",
        "-j",
        type=_parse_jobs_option,
        metavar="N",
        help="processes to use; default: auto, or 1 with --real-weights or --source",
    )


def _parse_jobs_option(value: str) -> str:
    if value != "auto" and not (value.isdecimal() and int(value) > 0):
        raise argparse.ArgumentTypeError(f"{value!r} is neither a positive number of processes nor auto")
    return value


def _can_share_pair(arguments: argparse.Namespace) -> bool:
    """A runtime that is a program starts quickly and is small, so two processes can each run their own."""
    from llm_conformance.adapters.registry import installed_adapters

    module = installed_adapters().get("".join(arguments.runtime).partition("==")[0])
    return bool(module and module.ADAPTER.program) and len(arguments.property) != 1 and os.cpu_count() != 1


def _xdist_flags(arguments: argparse.Namespace) -> list[str]:
    """One process judges all cells of a model and runtime, so more processes than such pairs would idle."""
    jobs = arguments.jobs or (
        "1" if arguments.real_weights or arguments.source else "auto"
    )  # two checkpoints may not fit
    runtimes = (
        1
        if getattr(arguments, "url", None) and not arguments.runtime
        else len(arguments.runtime) or MAX_PROCESSES
    )
    pairs = MAX_PROCESSES if "tiny:all" in arguments.model else len(arguments.model) * runtimes
    if jobs == "1":
        return []
    if pairs == 1:
        return SHARED_PAIR_FLAGS if _can_share_pair(arguments) else []
    count = ["logical", f"--maxprocesses={pairs}"] if jobs == "auto" else [jobs]
    return ["-p", "xdist.plugin", "-n", *count]


def run(arguments: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt):
        return _run_suites_with_pytest(arguments)
    # Interrupted before the previous report was replaced. It must not be mistaken for this run's.
    from llm_conformance.reports.publish import write_all_reports
    from llm_conformance.reports.results import Run

    write_all_reports(Run(partial=True), options.read_out(arguments))
    print("llm-conformance: interrupted before anything was judged.", file=sys.stderr)
    return 2


def _run_suites_with_pytest(arguments: argparse.Namespace) -> int:
    import pytest

    from llm_conformance.harness import plugin
    from llm_conformance.reports.progress import ProgressDisplay

    class Watcher:
        recorder: Any = None

        def pytest_sessionstart(self, session: pytest.Session) -> None:
            self.recorder = session.config.pluginmanager.get_plugin(plugin.RECORDER_PLUGIN_NAME)
            self.recorder.on_result = progress.count_finished_cell
            self.recorder.on_plan = progress.set_planned_cells

    folder = str(plugin.SUITES_FOLDER)
    # These flags keep out the current folder and the user's own pytest configuration.
    flags = [
        folder,
        f"--rootdir={folder}",
        "-c",
        os.devnull,
        "--noconftest",
        "--assert=plain",
        "--capture=no",
    ]
    flags += [
        "--disable-plugin-autoload",
        "-p",
        "no:cacheprovider",
        "-p",
        "no:terminal",
        "-p",
        plugin.__name__,
    ]
    flags += [f"--model={model}" for model in arguments.model] + options.as_flags(arguments)
    if arguments.strict:
        flags.append("--strict")
    flags += _xdist_flags(arguments)
    watcher = Watcher()
    environ = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTHONSAFEPATH": "1"}
    try:
        with ProgressDisplay() as progress, mock.patch.dict(os.environ, environ):
            status = pytest.main(flags, plugins=[watcher])
        if (recorder := watcher.recorder) is None and status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if recorder is None or status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
            return 2
        print(plugin.terminal_summary_text(recorder, sys.stdout.isatty(), arguments.verbose), end="")
    except KeyboardInterrupt:
        if watcher.recorder is None:
            raise
        return 2  # the partial results are already saved
    return recorder.status
