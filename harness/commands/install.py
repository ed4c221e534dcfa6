"""`llm-conformance install`: install a release of a runtime in its own environment."""

import argparse

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.environments import environment_of_installed_release, releases
from llm_conformance.harness.options import check_runtime_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runtime",
        nargs="+",
        metavar="NAME[==VERSION]",
        help="VERSION is a version number, `latest`, or `tested` (the default: the one that CI uses)",
    )
    parser.epilog = (
        "Prints the path of each environment's Python interpreter, or of the runtime's executable."
    )


def run(arguments: argparse.Namespace) -> int:
    requested = [spec.partition("==") for spec in arguments.runtime]
    for name, _, _ in requested:
        check_runtime_name(name)
    for name, _, version in requested:
        adapter = installed_adapters()[name].ADAPTER
        entry = releases.ensure_installed(adapter, version or releases.TESTED)
        entry.make_default()
        environment = environment_of_installed_release(adapter, entry)
        print(environment.program or environment.python)
    return 0
