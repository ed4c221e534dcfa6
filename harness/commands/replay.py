"""`llm-conformance replay`: run a stored case on whatever is installed."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness import options
from llm_conformance.harness.privacy import keys_in_use
from llm_conformance.harness.repro.stored import StoredCase, read_case
from llm_conformance.harness.run.replay import Verdict, replay
from llm_conformance.reports.redaction import without_keys
from llm_conformance.reports.text import printable, shortened

EXIT = {Verdict.FIXED: 0, Verdict.FAILING: 1, Verdict.COULD_NOT_RUN: 2}


def add_case_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE", type=Path, help="a bundle: its folder, zip or case.json")
    parser.add_argument("--model", help="the model, if it is no longer where the case says")
    parser.add_argument("--gguf", metavar="FILE", help="likewise for the GGUF that was held against it")
    parser.add_argument("--base", metavar="MODEL", help="likewise for the model that it was made from")
    options.add_arguments(parser.add_argument, options.places())


def read_case_arguments(arguments: argparse.Namespace) -> tuple[StoredCase, options.Options]:
    """The case, and the options that say where runtimes are."""
    case = read_case(arguments.case)
    case = replace(case, model=arguments.model, revision=None) if arguments.model else case
    case = replace(case, gguf=arguments.gguf or case.gguf, base=arguments.base or case.base)
    return case, options.Options(**options.read_places(arguments))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_case_arguments(parser)
    parser.add_argument("--runtime", metavar="NAME[==VERSION]", help="default: the case's, as installed")


def run(arguments: argparse.Namespace) -> int:
    case, places = read_case_arguments(arguments)
    runtime = arguments.runtime or case.runtime
    if runtime.partition("==")[0] != case.runtime:
        case = replace(case, way=None)  # another runtime has other calls
    done = without_keys(replay(case, runtime, places), keys_in_use(places))
    where = " ".join(filter(None, [done.result.runtime, done.result.runtime_version]))
    lines = [f"{done.verdict}: {case.property} on {where}, {case.model} (found on {case.runtime_version})"]
    values = {"input": case.input}
    if done.finding:
        lines.append(f"  {done.finding.summary}")
        values |= {"expected": done.finding.expected, "actual": done.finding.actual}
    lines += [
        f"  {name:9}{shortened(json.dumps(value, ensure_ascii=False))}" for name, value in values.items()
    ]
    if done.reason:
        lines.append(f"  {done.reason}")
        if not (case.model in PROFILES or case.model.startswith("tiny:") or done.result.runtime_version):
            lines.append("  If the model has moved, name it with --model.")
    print(printable("\n".join(lines)))
    return EXIT[done.verdict]
