"""A run as the terminal shows it: what is new, a line for each known fault, then the matrix."""

import json
import os
import shlex
import shutil
import textwrap
from collections import Counter, defaultdict
from io import StringIO
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from llm_conformance.reports import coverage
from llm_conformance.reports.causes import Cause, causes
from llm_conformance.reports.parting import parting
from llm_conformance.reports.results import FILES, Finding, Result, Run, Status, runtime_label
from llm_conformance.reports.text import printable, shortened

STYLES = {
    Status.FAIL: "bold red",
    Status.ERROR: "bold magenta",
    Status.KNOWN: "yellow",
    Status.FIXED: "bold cyan",
    Status.WARN: "yellow",
    Status.PASS: "green",
    Status.MISSING: "dim",
    Status.UNSUPPORTED: "dim",
}
MOST_MATRICES = 6  # more models than this become the rows of one table
LONGEST_VALUE = 300
MOST_ENTRIES = 6


def headline(result: Result) -> str:
    """One line on why a cell did not pass."""
    own = [finding.summary for finding in result.findings if finding.status is result.status]
    detail = own[0] if own else result.reason or ", ".join(result.stale)
    return printable(f"{result.status}: {detail}").partition("\n")[0]


def render(run: Run, out: Path, verdict: str, colour: bool) -> str:
    text = StringIO()
    width = shutil.get_terminal_size((140, 0)).columns
    console = Console(
        file=text, force_terminal=colour, width=width, highlight=False, markup=False, emoji=False
    )
    found = causes(run.results)
    accepted = [each for each in found if each.finding.status is Status.KNOWN or each.finding.in_baseline]
    for cause in found:
        if cause not in accepted:
            _print_cause(console, cause, out)
    if accepted:
        console.print("\nKnown, with the details and the scripts in the page:")
    for cause in accepted:
        _print_known(console, cause)
    by_model = defaultdict(list)
    for result in run.results:
        by_model[result.model].append(result)
    # A model that could not be had gets its one message, not a matrix full of it.
    shown = {model: cells for model, cells in by_model.items() if any(r.runtime_version for r in cells)}
    if len(shown) > MOST_MATRICES:
        _print_matrix(console, "", [cell for cells in shown.values() for cell in cells], "model")
    else:
        for model, cells in shown.items():
            _print_matrix(console, model, cells, "property")
    _print_remarks(console, run.results)
    counts = Counter(result.status for result in run.results)
    totals = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    if run.results:
        cases = sum(result.cases for result in run.results)
        console.print(printable(f"\n{coverage.judged(run.results)}"), soft_wrap=True)
        others = sum(sum(each.outcomes.not_judged.values()) for each in run.results if each.outcomes)
        counted = f"{cases:,} cases and {others:,} not judged" if others else f"{cases:,} cases"
        console.print(f"{totals}; {counted}, seed {run.settings.get('seed')}.", style="bold")
        console.print(
            printable(f"Results: {_short(out / 'report.html')}, and results.json beside it"), soft_wrap=True
        )
    if new := sum(each.finding.status is Status.FAIL for each in found):
        console.print(f"{new} new fault{'s' * (new > 1)}, at the top.", style="bold red")
    if verdict:
        console.print(printable(verdict), style="bold red", soft_wrap=True)
    return "".join(line.rstrip() + "\n" for line in text.getvalue().splitlines())


def _print_matrix(console: Console, title: str, results: list[Result], row_field: str) -> None:
    """A cell shows the worst status of the results that fall in it."""
    cells: dict[tuple[str, tuple[str, str]], Status] = {}
    for result in sorted(results, key=lambda result: list(Status).index(result.status)):
        column = (result.runtime, result.runtime_version or "")
        cells.setdefault((getattr(result, row_field), column), result.status)
    rows = list(dict.fromkeys(getattr(result, row_field) for result in results))
    columns = list(dict.fromkeys((result.runtime, result.runtime_version or "") for result in results))
    room = console.width - max(map(len, [title[:30], *rows]))
    while columns:  # as many columns at a time as fit
        count = 1
        while count < len(columns) and sum(max(*map(len, c), 7) + 2 for c in columns[: count + 1]) <= room:
            count += 1
        table = Table(box=None, pad_edge=False)
        table.add_column(Text(printable(title), overflow="fold"), max_width=max(30, *map(len, rows)))
        for name, version in columns[:count]:
            table.add_column(Text(printable(f"{name}\n{version}")))
        for row in rows:
            table.add_row(Text(printable(row)), *[_status(cells.get((row, c))) for c in columns[:count]])
        console.print()
        console.print(table)
        columns = columns[count:]


def _status(status: Status | None) -> Text:
    if status is None:
        return Text("")
    return Text("-" if status is Status.UNSUPPORTED else status, STYLES[status])


def _print_cause(console: Console, cause: Cause, out: Path) -> None:
    result, finding = cause.result, cause.finding
    where = f"  {result.property}  {runtime_label(result)}  {result.model}"
    console.print()
    console.print(
        Text.assemble((finding.status.upper(), STYLES[finding.status]), printable(where)), soft_wrap=True
    )
    note = " ".join(filter(None, [finding.summary, *finding.narrowed, finding.effect]))
    console.print(Padding(Text(printable(note)), (0, 2)))
    parts = parting(finding.expected, finding.actual, finding.pieces) * (
        not finding.kind.startswith("raises")
    )
    others = [f"{each.result.property} of {each.result.model}" for each in cause.sightings[1:]]
    others = [each.removesuffix(f" of {result.model}") for each in dict.fromkeys(others)]
    rows = {
        "call": finding.call * (finding.call not in note),
        "input": _value(finding.input, finding)
        + (f"  (one of {finding.count:,})" if finding.count > 1 else ""),
        "expected": _value(finding.expected, finding),
        "actual": _value(finding.actual, finding),
        "parting": parts * (parts not in note),
        "also in": shortened(", ".join(each for each in others if each != result.property), LONGEST_VALUE),
        "fix": "--fix DIR writes the corrected file." * bool(finding.fix),
        "repro": finding.repro
        and shlex.join([_short(out / finding.repro / "repro.py"), *finding.repro_arguments]),
        "note": finding.repro_note,
    }
    for name, value in rows.items():
        if value:
            console.print(Text.assemble((f"  {name:9}", "dim"), printable(value)), soft_wrap=True)
    if entries := list(dict.fromkeys(each.finding.entry for each in cause.sightings if each.finding.entry)):
        advice = (
            "If it is not yours to mend"
            if result.runtime == FILES
            else "Run the script, and report it upstream. Till it is mended"
        )
        console.print(
            f"  {advice}, accept it with --baseline, or with this in a ledger for --known:", soft_wrap=True
        )
        console.print(
            textwrap.indent(printable("\n".join(entries[:MOST_ENTRIES]).rstrip()), "    "),
            style="dim",
            soft_wrap=True,
        )

        if entries[MOST_ENTRIES:]:
            console.print(
                f"  results.json has {len(entries) - MOST_ENTRIES} more entries, for its other cells."
            )


def _print_known(console: Console, cause: Cause) -> None:
    known = cause.finding.known or {}
    where = f"{cause.result.runtime}  {', '.join(cause.properties)}"
    said = f"  {where}: {shortened(cause.finding.headline, 160)} [{known.get('id', 'in the baseline')}]"
    link = f" {known['upstream']}" if known.get("upstream") else ""
    console.print(
        Text.assemble(("KNOWN", STYLES[Status.KNOWN]), printable(said + link).replace("\n", " ")),
        soft_wrap=True,
    )


def _value(value: Any, finding: Finding) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) and value and all(str(id) in finding.pieces for id in value):
        text += "  " + " ".join(json.dumps(finding.pieces[str(id)], ensure_ascii=False) for id in value)
    return text if len(text) <= LONGEST_VALUE else text[:LONGEST_VALUE] + " ..."


def _print_remarks(console: Console, results: list[Result]) -> None:
    """Stand-ins, stale ledger entries, and what was not judged: each said once."""
    remarks = dict.fromkeys(("note", note) for result in results for note in result.notes)
    for result in results:
        for entry in result.stale:
            remarks["fixed", f"The ledger entry {entry} no longer fails on {result.runtime_version}."] = None
    several = len({result.model for result in results}) > 1
    for each in coverage.omissions(results):
        where = each.where + f", for {each.models}" * several
        remarks["-" if each.label == Status.UNSUPPORTED else each.label, f"{each.reason}  [{where}]"] = None
    console.print()
    for label, remark in remarks:
        style = STYLES[Status(label)] if label in list(Status) else "dim"
        console.print(Text.assemble((f"{label:8}", style), printable(remark)), soft_wrap=True)


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
