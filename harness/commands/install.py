"""`llm-conformance install`: a release of a runtime, in an environment of its own."""

import argparse

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.environments import environment_of, releases
from llm_conformance.harness.options import check_runtime_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runtime",
        nargs="+",
        metavar="NAME[==VERSION]",
        help="VERSION is a release, `latest`, or `tested`, which is the default",
    )
    parser.epilog = "Prints the path of each interpreter, or of the runtime's program."


def run(arguments: argparse.Namespace) -> int:
    asked = [spec.partition("==") for spec in arguments.runtime]
    for name, _, _ in asked:
        check_runtime_name(name)
    for name, _, version in asked:
        adapter = installed_adapters()[name].ADAPTER
        entry = releases.provision(adapter, version or releases.TESTED)
        entry.make_default()
        environment = environment_of(adapter, entry)
        print(environment.program or environment.python)
    return 0
