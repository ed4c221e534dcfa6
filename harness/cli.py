"""The `llm-conformance` command."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from llm_conformance.adapters.errors import CannotJudge, Missing
from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.text import escape_unprintable

SUBCOMMAND_DESCRIPTIONS = {
    "check": "test models on the installed runtimes",
    "list": "show the models, runtimes and properties",
    "install": "install a release of a runtime in an environment of its own",
    "scripted": "write a tiny test model for your server to load, which lets --url test more",
    "record": "save a model's predictions, to compare a server with them later",
    "replay": "run a saved failing case again",
    "report": "merge result files into a page, Markdown and JUnit",
    "diff": "compare two result files",
    "ledger": "propose the known faults to close, and the new ones to confirm, from result files",
    "bisect": "find the release of a runtime that introduced or fixed a saved test failure",
}


class _BrokenPipeSafeOutput(io.TextIOWrapper):
    """Ignores a closed pipe, as after `| head`, so that it changes neither results nor exit status."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            super().flush()


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # run as a program, so we may change process-wide state
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job gets SIGTERM
        # Hypothesis would keep its tables in the current folder, which may be a model's.
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache_folder() / "hypothesis"))
        for name in ("stdout", "stderr"):
            if stream := getattr(sys, name):  # characters that the encoding lacks become escapes
                setattr(
                    sys,
                    name,
                    _BrokenPipeSafeOutput(
                        stream.buffer, stream.encoding, "backslashreplace", line_buffering=True
                    ),
                )
    try:
        return _parse_and_run_subcommand(sys.argv[1:] if argv is None else argv)
    except (UsageError, Missing, CannotJudge, ModelError) as error:
        print(f"llm-conformance: {escape_unprintable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _parse_and_run_subcommand(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="llm-conformance", description="A conformance suite for LLM runtimes."
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in SUBCOMMAND_DESCRIPTIONS.items():
        subparser = subparsers.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:  # only the chosen command pays for its imports
            command = importlib.import_module(f"llm_conformance.harness.commands.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
