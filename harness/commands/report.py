"""`llm-conformance report`: merge result files, and write every report from them."""

import argparse
import sys
from pathlib import Path

from llm_conformance.harness.options import Options
from llm_conformance.harness.privacy import local_path_replacements
from llm_conformance.reports import terminal
from llm_conformance.reports.coverage import message_if_nothing_judged
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_same_file
from llm_conformance.reports.merge import (
    RESULTS_FILENAME,
    copy_repro_folders,
    describe_missing_or_repeated_shards,
    merge_runs,
    read_result_files,
)
from llm_conformance.reports.publish import HTML_REPORT_FILENAME, check_output_folder, write_all_reports
from llm_conformance.reports.redaction import redact_local_paths
from llm_conformance.reports.results import Run, Status, totals
from llm_conformance.reports.text import count_with_plural_noun, escape_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="+", metavar="RESULTS", type=Path, help="a results.json, or a folder that holds some"
    )
    parser.add_argument("--out", default=Options.out, type=Path, metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 on a new failure or a known fault that no longer occurs, "
        "and with 2 if a CI job had an error or its results are missing",
    )
    parser.add_argument(
        "--expect",
        type=int,
        default=1,
        metavar="N",
        help="with --check, exit with 2 if there are fewer than N result files",
    )
    parser.add_argument("--verbose", "-v", action="store_true", help="also print the full terminal report")


def run(arguments: argparse.Namespace) -> int:
    out = arguments.out
    runs = read_result_files(arguments.results, skip=out)
    in_place = any(is_same_file(file, out / RESULTS_FILENAME) for file in runs)
    if in_place and len(runs) > 1:
        raise UsageError(
            f"The report would overwrite {out / RESULTS_FILENAME}, one of its inputs. Give another --out."
        )
    check_output_folder(out)
    try:
        for file, job in runs.items():
            copy_repro_folders(job, file.parent, out)
    except OSError as error:
        raise UsageError(f"Cannot copy the repro folders to {out}: {error}") from error
    merged = merge_runs(runs.values())
    if not in_place:
        merged.settings["merged_files"] = len(runs)
    write_all_reports(redact_local_paths(merged, local_path_replacements(Options())), out)
    if arguments.verbose:
        print(terminal.render_terminal_report(merged, out, "", sys.stdout.isatty(), verbose=True), end="")
    print(f"{totals(merged.results)}, from {count_with_plural_noun(len(runs), 'result file')}.")
    problems = _problems_with_exit_codes(runs, arguments.expect)
    for _, problem in problems:
        print(escape_unprintable(problem))
    print(
        escape_unprintable(
            f"Wrote {out / HTML_REPORT_FILENAME}, with {RESULTS_FILENAME}, summary.md and junit.xml."
        )
    )
    return min((status for status, _ in problems), default=0) if arguments.check else 0


def _problems_with_exit_codes(runs: dict[Path, Run], expected: int) -> list[tuple[int, str]]:
    """(exit status, message) pairs. Each file is checked alone, so that one job cannot hide another."""
    problems = [(2, problem) for problem in describe_missing_or_repeated_shards(runs.values())]
    if len(runs) < expected:
        problems.append((2, f"Expected {expected} result files."))
    for file, job in runs.items():
        original = next(other for other in runs if runs[other] == job)
        statuses = [result.status for result in job.results]
        stale = sorted({entry for result in job.results for entry in result.stale})
        found = [
            (Status.FAIL in statuses, 1, "has new failures"),
            (stale or Status.FIXED in statuses, 1, f"has stale ledger entries: {', '.join(stale)}"),
            (Status.ERROR in statuses, 2, "has checks that could not be judged because of an error"),
            (job.unread, 2, f"judged no tokenizer property for {', '.join(job.unread)}"),
            (original != file and "started" in job.settings, 2, f"is a copy of {original}"),
            (job.partial, 2, "is partial: its run was cut short"),
            (message_if_nothing_judged(job.results), 2, "judged nothing"),
        ]
        problems += [(status, f"{file} {what}.") for holds, status, what in found if holds]
    return problems
