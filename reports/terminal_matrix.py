"""The status of every cell, as tables for the terminal."""

from collections import defaultdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from llm_conformance.reports.results import Result, Status
from llm_conformance.reports.text import escape_unprintable

COLOUR_BY_STATUS: dict[str, str] = {
    Status.FAIL: "bold red",
    Status.ERROR: "bold magenta",
    Status.KNOWN: "yellow",
    Status.FIXED: "bold cyan",
    Status.WARN: "yellow",
    Status.PASS: "green",
    Status.MISSING: "dim",
    Status.UNSUPPORTED: "dim",
}
MAX_PER_MODEL_TABLES = 6  # with more models than this, each model is one row of a single table
MAX_TITLE_WIDTH = 30


def print_status_tables(console: Console, results: list[Result]) -> None:
    by_model = defaultdict(list)
    for result in results:
        by_model[result.model].append(result)
    # A model that could not be fetched gets one message, and no matrix of identical cells.
    shown = {model: cells for model, cells in by_model.items() if any(c.runtime_version for c in cells)}
    if len(shown) > MAX_PER_MODEL_TABLES:
        _print_status_table(console, "", [cell for cells in shown.values() for cell in cells], "model")
    else:
        for model, cells in shown.items():
            _print_status_table(console, model, cells, "property")


def _print_status_table(console: Console, title: str, results: list[Result], row_field: str) -> None:
    """Where several results share a row and a column, the worst status is shown."""
    statuses: dict[tuple[str, tuple[str, str]], Status] = {}
    for result in sorted(results, key=lambda result: list(Status).index(result.status)):
        column = (result.runtime, result.runtime_version or "")
        statuses.setdefault((getattr(result, row_field), column), result.status)
    rows = list(dict.fromkeys(getattr(result, row_field) for result in results))
    columns = list(dict.fromkeys((result.runtime, result.runtime_version or "") for result in results))
    available = console.width - max(map(len, [title[:MAX_TITLE_WIDTH], *rows]))
    while columns:  # one table for as many columns as fit
        count = 1
        while count < len(columns) and sum(map(_column_width, columns[: count + 1])) <= available:
            count += 1
        table = Table(box=None, pad_edge=False)
        table.add_column(
            Text(escape_unprintable(title), overflow="fold"), max_width=max(MAX_TITLE_WIDTH, *map(len, rows))
        )
        for name, version in columns[:count]:
            table.add_column(Text(escape_unprintable(f"{name}\n{version}")))
        for row in rows:
            cells = [_styled_status(statuses.get((row, column))) for column in columns[:count]]
            table.add_row(Text(escape_unprintable(row)), *cells)
        console.print()
        console.print(table)
        columns = columns[count:]


def _column_width(heading: tuple[str, str]) -> int:
    return max(*map(len, heading), len(Status.MISSING)) + 2


def _styled_status(status: Status | None) -> Text:
    if status is None:
        return Text("")
    return Text("-" if status is Status.UNSUPPORTED else status, COLOUR_BY_STATUS[status])
