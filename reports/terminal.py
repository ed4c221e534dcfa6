"""A run as the terminal shows it: progress, the matrix, then each finding."""

import json
import os
import shlex
import shutil
from collections import Counter, defaultdict
from contextlib import AbstractContextManager
from io import StringIO
from pathlib import Path
from typing import Any

import rich.progress
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from llm_conformance.reports import coverage
from llm_conformance.reports.results import Finding, Result, Run, Status, stance_of
from llm_conformance.reports.text import printable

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


class Progress(AbstractContextManager["Progress"]):
    """A bar on a terminal, and in a log a line for each runtime."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._seen: set[str] = set()
        self._bar.start()

    def advance(self, result: Result, total: int) -> None:
        doing = printable(f"{result.model} on {result.runtime}")
        self._bar.update(self._task, advance=1, total=total, description=f"{doing}: {result.property}")
        if self._bar.disable and doing not in self._seen and result.status.judged:
            self._seen.add(doing)
            self._console.print(Text(f"[{self._bar.tasks[0].completed}/{total}] {doing}"), soft_wrap=True)

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()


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
    for status in (Status.KNOWN, Status.WARN, Status.FAIL):  # the worst end up nearest the prompt
        for result in run.results:
            for finding in result.findings:
                if finding.status is status:
                    _print_finding(console, result, finding, out)
    _print_remarks(console, run.results)
    counts = Counter(result.status for result in run.results)
    totals = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    if run.results:
        cases = sum(result.cases for result in run.results)
        console.print(printable(f"\n{coverage.judged(run.results)}"), soft_wrap=True)
        console.print(f"{totals}; {cases:,} cases, seed {run.settings.get('seed')}.", style="bold")
        console.print(
            printable(f"Results: {_short(out / 'report.html')}, and results.json beside it"), soft_wrap=True
        )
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


def _print_finding(console: Console, result: Result, finding: Finding, out: Path) -> None:
    where = f"  {result.property}  {result.runtime} {result.runtime_version}  {result.model}"
    console.print()
    console.print(
        Text.assemble((finding.status.upper(), STYLES[finding.status]), printable(where)), soft_wrap=True
    )
    console.print(
        Padding(Text(printable(finding.known["reason"] if finding.known else finding.summary)), (0, 2))
    )
    rows = {
        "input": _value(finding.input, finding)
        + (f"  (one of {finding.count:,})" if finding.count > 1 else ""),
        "expected": _value(finding.expected, finding),
        "actual": _value(finding.actual, finding),
        "through": ", ".join(finding.ways),
        "stance": stance_of(finding),
        "upstream": finding.known and finding.known["upstream"],
        "repro": finding.repro
        and shlex.join([_short(out / finding.repro / "repro.py"), *finding.repro_arguments]),
        "note": finding.repro_note,
    }
    for name, value in rows.items():
        if value:
            console.print(Text.assemble((f"  {name:9}", "dim"), printable(value)), soft_wrap=True)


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
