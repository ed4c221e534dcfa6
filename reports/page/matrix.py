"""Lays the cells out in tables, without the rows and columns in which nothing was tested."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from llm_conformance.reports.page.areas import Area, area_of
from llm_conformance.reports.page.next_steps import Explainer, Explanation, Step, explain_not_run, list_names
from llm_conformance.reports.results import Result, Run, Status, runtime_label

MAX_MODEL_SECTIONS = 6  # with more models than this, the tiny ones share a section and become rows
UNTESTED = (Status.MISSING, Status.UNSUPPORTED)

Key = TypeVar("Key")


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: dict[str, list[Result | Explanation]]  # an Explanation where the run has no result


@dataclass(frozen=True)
class OmittedCells:
    """Cells that are in no table, and were not tested for one reason."""

    reason: str
    steps: tuple[Step, ...]
    cells: list[Result]

    @property
    def where(self) -> str:
        properties = list_names([cell.property for cell in self.cells], 12)
        runtimes = list_names([cell.runtime for cell in self.cells], 12)
        models = list_names([cell.model for cell in self.cells], 12)
        return f"{properties} on {runtimes}, with {models}"


@dataclass(frozen=True)
class Section:
    title: str
    tables: list[Table]
    omitted: list[OmittedCells]


def build_sections(run: Run, explainer: Explainer) -> list[Section]:
    by_model = _group_by(run.results, lambda cell: cell.model)
    architectures = []
    if len(by_model) > MAX_MODEL_SECTIONS:
        for model in sorted(model for model in by_model if model.startswith("tiny:")):
            architectures += by_model.pop(model)
    sections = []
    for model, cells in by_model.items():
        by_area = _group_by(cells, lambda cell: area_of(cell.property))
        tables = [_table(area, by_area[area], models_as_rows=False) for area in Area if area in by_area]
        sections.append(_section(model, cells, tables, explainer))
    if architectures:
        by_runtime = _group_by(architectures, runtime_label)
        tables = [_table(runtime, cells, models_as_rows=True) for runtime, cells in by_runtime.items()]
        sections.append(_section("Architectures", architectures, tables, explainer))
    return sections


def _table(title: str, cells: list[Result], models_as_rows: bool) -> Table:
    def position(cell: Result) -> tuple[str, str]:
        return (cell.model, cell.property) if models_as_rows else (cell.property, runtime_label(cell))

    cell_at = {position(cell): cell for cell in cells}
    tested = [position(cell) for cell in cells if cell.status not in UNTESTED]
    tested_rows, tested_columns = {row for row, _ in tested}, {column for _, column in tested}
    rows = {row: cell for (row, _), cell in cell_at.items() if row in tested_rows}
    columns = {column: cell for (_, column), cell in cell_at.items() if column in tested_columns}

    def content(row: str, column: str) -> Result | Explanation:
        if (row, column) in cell_at:
            return cell_at[row, column]
        return explain_not_run(rows[row].model, columns[column].runtime, column if models_as_rows else row)

    return Table(str(title), list(columns), {row: [content(row, name) for name in columns] for row in rows})


def _section(title: str, cells: list[Result], tables: list[Table], explainer: Explainer) -> Section:
    shown = {id(cell) for table in tables for row in table.rows.values() for cell in row}
    groups: dict[tuple[str, tuple[Step, ...]], list[Result]] = defaultdict(list)
    for cell in cells:
        if id(cell) not in shown:
            explanation = explainer.explain(cell)
            # The links of different properties differ, and would keep their lines apart.
            steps = tuple(Step(step.text, step.command) for step in explanation.steps)
            groups[_without_runtime_name(explanation.reason, cell.runtime), steps].append(cell)
    omitted = [OmittedCells(reason, steps, members) for (reason, steps), members in groups.items()]
    omitted.sort(key=lambda group: not any(step.command for step in group.steps))
    return Section(title, [table for table in tables if table.rows], omitted)


def _without_runtime_name(reason: str, runtime: str) -> str:
    """So that runtimes which lack the same feature share a line."""
    if reason.startswith(f"{runtime} "):
        return "the runtime" + reason.removeprefix(runtime).replace(f"; {runtime} ", "; the runtime ")
    return reason


def _group_by(cells: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    groups: dict[Key, list[Result]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups
