"""The `llm-conformance` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from llm_conformance.fixtures.errors import ModelError
from llm_conformance.harness.errors import CannotJudge, Missing, UsageError
from llm_conformance.reports.text import printable

COMMANDS = {
    "check": "judge models on the installed runtimes",
    "list": "show the models, runtimes and properties",
    "install": "install a release of a runtime in an environment of its own",
    "replay": "run a stored case again",
    "report": "merge result files into a page, Markdown and JUnit",
    "diff": "compare two result files",
    "bisect": "find the release in which a stored case changed",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="llm-conformance", description="A conformance suite for LLM runtimes."
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=purpose, description=purpose)
        if name in argv[:1]:  # only the chosen command pays for its imports
            command = importlib.import_module(f"llm_conformance.harness.commands.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (UsageError, Missing, CannotJudge, ModelError) as error:
        print(f"llm-conformance: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
