"""`llm-conformance replay`: run a stored case on whatever is installed."""

import argparse
from dataclasses import replace
from pathlib import Path

from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness import options
from llm_conformance.harness.privacy import api_keys_in_use
from llm_conformance.harness.repro.stored import StoredCase, read_case
from llm_conformance.harness.run.replay import ReplayVerdict, replay
from llm_conformance.reports.evidence import input_and_output_lines
from llm_conformance.reports.redaction import redact_api_keys
from llm_conformance.reports.text import as_one_line_json, escape_unprintable

EXIT_CODE_BY_VERDICT = {ReplayVerdict.FIXED: 0, ReplayVerdict.FAILING: 1, ReplayVerdict.COULD_NOT_RUN: 2}


def add_saved_case_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "case",
        metavar="CASE",
        type=Path,
        help="the saved failing test case: a repro folder, its zip or its case.json",
    )
    parser.add_argument(
        "--model", help="the path of the model, if it has moved since the failing case was saved"
    )
    parser.add_argument(
        "--gguf",
        metavar="FILE",
        help="the path of the GGUF that the model was compared with, if it has moved",
    )
    parser.add_argument("--base", metavar="MODEL", help="the path of the base model, if it has moved")
    parser.add_argument("--source", metavar="MODEL", help="the path of the source model, if it has moved")
    options.add_arguments(parser.add_argument, options.places())


def read_saved_case_arguments(arguments: argparse.Namespace) -> tuple[StoredCase, options.Options]:
    """The case, and the options that say where runtimes are."""
    case = read_case(arguments.case)
    case = replace(case, model=arguments.model, revision=None) if arguments.model else case
    case = replace(
        case,
        gguf=arguments.gguf or case.gguf,
        base=arguments.base or case.base,
        source=arguments.source or case.source,
    )
    return case, options.Options(**options.read_places(arguments))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_case_arguments(parser)
    parser.add_argument(
        "--runtime",
        metavar="NAME[==VERSION]",
        help="default: the installed release of the runtime that failed",
    )


def run(arguments: argparse.Namespace) -> int:
    case, places = read_saved_case_arguments(arguments)
    runtime = arguments.runtime or case.runtime
    if runtime.partition("==")[0] != case.runtime:
        case = replace(case, way=None)  # another runtime has other calls
    done = redact_api_keys(replay(case, runtime, places), api_keys_in_use(places))
    where = " ".join(filter(None, [done.result.runtime, done.result.runtime_version]))
    lines = [f"{done.verdict}: {case.property} on {where}, {case.model} (found on {case.runtime_version})"]
    if done.finding:
        lines.append(f"  {done.finding.summary}")
    values = input_and_output_lines(done.finding) if done.finding else {"input": as_one_line_json(case.input)}
    lines += [f"  {name:11}{value}" for name, value in values.items()]
    if done.reason:
        lines.append(f"  {done.reason}")
        if not (case.model in PROFILES or case.model.startswith("tiny:") or done.result.runtime_version):
            lines.append("  If the model has moved, name it with --model.")
    print(escape_unprintable("\n".join(lines)))
    return EXIT_CODE_BY_VERDICT[done.verdict]
