"""`llm-conformance diff`: what is newly failing, fixed, and no longer judged."""

import argparse
from pathlib import Path

from llm_conformance.reports import markdown
from llm_conformance.reports.changes import Change, compare
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_same_file
from llm_conformance.reports.merge import merge, read_runs
from llm_conformance.reports.text import printable, shortened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path, help="a results.json, or a folder that holds some")
    parser.add_argument("new", metavar="NEW", type=Path, help="the later results, in the same form")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a job summary")


def run(arguments: argparse.Namespace) -> int:
    old_runs, new_runs = read_runs([arguments.old]), read_runs([arguments.new])
    shared = [file for file in new_runs if any(is_same_file(file, other) for other in old_runs)]
    if shared and len(old_runs) != len(new_runs):  # as in `diff reports reports/latest`
        raise UsageError(
            f"{shared[0]} is inside both OLD and NEW, which would hide its changes. Name it directly."
        )
    old, new = merge(old_runs.values()), merge(new_runs.values())
    changes = compare(old, new)
    for title, section in changes.sections().items():
        if section:
            print(f"## {title}\n" if arguments.markdown else f"{title}:")
            print(*map(_as_markdown if arguments.markdown else _as_text, section), sep="\n", end="\n\n")
    counts = [f"{len(section)} {title.lower()}" for title, section in changes.sections().items()]
    print(", ".join(counts) + ".")
    for name, compared in {"OLD": old, "NEW": new}.items():
        if compared.partial:
            print(f"{name} is partial: its run was cut short.")
    return 1 if changes.newly_failing or changes.no_longer_judged else 0


def _as_text(change: Change) -> str:
    cell = change.cell
    lines = [f"  {cell.property}  {cell.runtime}  {cell.model}  ({change.transition})"]
    if change.detail:
        lines.append(f"    {_detail(change)}")
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _as_markdown(change: Change) -> str:
    line = f"- {markdown.where(change.cell)} ({markdown.code(change.transition)})"
    return f"{line}: {markdown.code(_detail(change))}" if change.detail else line


def _detail(change: Change) -> str:
    return shortened(f"{change.severity.upper()}: {change.detail}" if change.severity else change.detail)
