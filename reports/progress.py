"""Shows how far a run is, and what is left."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager

import rich.progress
from rich.console import Console
from rich.table import Column
from rich.text import Text

from llm_conformance.reports.results import Result, Status
from llm_conformance.reports.text import escape_unprintable


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    """Draws a bar on a terminal. In a log, it prints one line for each model and runtime."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._seen: set[str] = set()
        self._left: Counter[str] = Counter()
        self._failing = 0
        self._bar.start()

    def set_planned_cells(self, runtimes: Iterable[str]) -> None:
        """`runtimes` has one name for each planned cell."""
        self._left = Counter(runtimes)

    def count_finished_cell(self, result: Result, total: int) -> None:
        self._left -= Counter([result.runtime])
        self._failing += result.status is Status.FAIL
        doing = escape_unprintable(f"{result.model} on {result.runtime}")
        left = ", ".join(f"{runtime} {count}" for runtime, count in self._left.items()) or "nothing"
        state = f"{self._failing} failing; left: {left}" if self._failing else f"left: {left}"
        self._bar.update(
            self._task, advance=1, total=total, description=f"{doing}: {result.property}\n{state}"
        )
        if self._bar.disable and doing not in self._seen and result.status.judged:
            self._seen.add(doing)
            self._console.print(
                Text(f"[{self._bar.tasks[0].completed}/{total}] {doing}; {state}"), soft_wrap=True
            )

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
