"""`llm-conformance diff`: what is newly failing, fixed, and no longer judged."""

import argparse
from pathlib import Path

from llm_conformance.reports import markdown
from llm_conformance.reports.changes import CellChange, compare_runs
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_same_file
from llm_conformance.reports.merge import merge_runs, read_result_files
from llm_conformance.reports.text import escape_unprintable, truncate_with_ellipsis


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path, help="a results.json, or a folder that holds some")
    parser.add_argument("new", metavar="NEW", type=Path, help="the later results, in the same form")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a job summary")
    parser.add_argument(
        "--common",
        action="store_true",
        help="ignore the cells of OLD that NEW did not run, as on another night",
    )


def run(arguments: argparse.Namespace) -> int:
    old_runs, new_runs = read_result_files([arguments.old]), read_result_files([arguments.new])
    shared = [file for file in new_runs if any(is_same_file(file, other) for other in old_runs)]
    if shared and len(old_runs) != len(new_runs):  # as in `diff reports reports/latest`
        raise UsageError(
            f"The result file {shared[0]} is inside both OLD and NEW, which would hide its changes. Name it "
            "directly."
        )
    old, new = merge_runs(old_runs.values()), merge_runs(new_runs.values())
    if arguments.common:
        ran = {(result.model, result.runtime, result.property) for result in new.results}
        old.results = [each for each in old.results if (each.model, each.runtime, each.property) in ran]
    changes = compare_runs(old, new)
    for title, section in changes.sections().items():
        if section:
            print(f"## {title}\n" if arguments.markdown else f"{title}:")
            print(
                *map(_format_change_as_markdown if arguments.markdown else _format_change_as_text, section),
                sep="\n",
                end="\n\n",
            )
    counts = [f"{len(section)} {title.lower()}" for title, section in changes.sections().items()]
    print(", ".join(counts) + ".")
    for name, compared in {"OLD": old, "NEW": new}.items():
        if compared.partial:
            print(f"{name} is partial: its test run was interrupted, so some results are missing.")
    return 1 if changes.newly_failing or changes.no_longer_judged else 0


def _format_change_as_text(change: CellChange) -> str:
    cell = change.cell
    lines = [f"  {cell.property}  {cell.runtime}  {cell.model}  ({change.status_transition_text})"]
    if change.detail:
        lines.append(f"    {_change_summary_with_severity(change)}")
    return "\n".join(escape_unprintable(line).replace("\n", "\\n") for line in lines)


def _format_change_as_markdown(change: CellChange) -> str:
    line = (
        f"- {markdown.format_cell_label(change.cell)} "
        f"({markdown.inline_code_span(change.status_transition_text)})"
    )
    return (
        f"{line}: {markdown.inline_code_span(_change_summary_with_severity(change))}"
        if change.detail
        else line
    )


def _change_summary_with_severity(change: CellChange) -> str:
    return truncate_with_ellipsis(
        f"{change.severity.upper()}: {change.detail}" if change.severity else change.detail
    )
