"""Mutation testing: injects one-line bugs into private copies of the runtimes, and counts those caught.

A first run traces the unchanged copies to measure line coverage. Each mutant is then tested only with the
cells that execute its line. A mutant that no cell executes is reported as "never run".
"""

import argparse
import ast
import contextlib
import importlib.util
import json
import os
import random
import re
import shutil
import sys
import tempfile
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

from mutation import sites

from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.reports.results import Status

MUTATION_FOLDER = Path(__file__).resolve().parent / "mutation"
TRACE_FOLDER = MUTATION_FOLDER.parents[1] / "build" / "mutants"
FAILING_STATUSES = (Status.FAIL, Status.ERROR)
Area = dict[str, Any]


@dataclass(frozen=True)
class Mutant:
    area: Area
    file: str
    function: str
    kind: str
    span: tuple[int, int, int, int]
    before: str
    after: str
    cells: list[Cell]

    @property
    def id(self) -> str:
        return f"{self.area['runtime']}/{self.file}:{self.span[0]}:{self.span[1]} {self.kind}"


def read_areas(scope: str) -> list[Area]:
    table = tomllib.loads((MUTATION_FOLDER / f"{scope}.toml").read_text())
    return [
        area | {"skip": table["skip"], "trace": TRACE_FOLDER / f"{scope}-{area['runtime']}.json"}
        for area in table["area"]
    ]


def package_folder(runtime: str) -> Path:
    spec = importlib.util.find_spec(runtime.replace("-", "_"))
    assert spec and spec.origin, f"{runtime} is not installed"
    return Path(spec.origin).parent


@contextlib.contextmanager
def private_session(
    runtime: str, changed: dict[str, str], trace: bool = False
) -> Iterator[tuple[Session, Path]]:
    """A session whose runtime is a copy made of symlinks, except for the `changed` files."""
    with tempfile.TemporaryDirectory() as name:
        folder, original = Path(name), package_folder(runtime)
        shutil.copytree(original, folder / original.name, copy_function=os.symlink)
        for file, source in changed.items():
            (folder / original.name / file).unlink()
            (folder / original.name / file).write_text(source)
        if trace:
            shutil.copy(MUTATION_FOLDER / "sitecustomize.py", folder)
        # Servers are started with `sys.executable`, and inherit these environment variables.
        python = folder / "python"
        python.write_text(
            f'#!/bin/sh\nPYTHONPATH={folder} MUTANTS_TRACE={folder} exec {sys.executable} "$@"\n'
        )
        python.chmod(0o755)
        options = Options(pythons={runtime: python}, out=folder / "out", timeout=120 if trace else 20)
        no_bundles = mock.patch("llm_conformance.harness.run.session.write_bundle", return_value=None)
        with no_bundles, Session(options) as session:
            yield session, folder


def cells_of(area: Area) -> list[Cell]:
    ids = [id for name in area["properties"] for id in select_property_ids([name])]
    return [Cell(model, area["runtime"], id) for model in area["models"] for id in ids]


def record_coverage(scope: str, runtime: str) -> None:
    """For each cell that passes, record its duration and the lines that it executed."""
    areas = [area for area in read_areas(scope) if area["runtime"] == runtime]
    cells = sorted(
        dict.fromkeys(cell for area in areas for cell in cells_of(area)), key=lambda cell: cell.model
    )
    with private_session(runtime, {}, trace=True) as (session, folder):
        package = folder / package_folder(runtime).name
        (folder / "files").write_text(
            "\n".join(str(package / file) for area in areas for file in area["code"])
        )
        (folder / "log").touch()
        traced: dict[int, Any] = {}
        with (folder / "cell").open("wb", buffering=0) as current:
            for index, cell in enumerate(cells):
                os.pwrite(current.fileno(), bytes([index]), 0)
                if (result := session.judge(cell)).status in FAILING_STATUSES:
                    print(f"skipping a cell that fails even without a mutant: {cell}", file=sys.stderr)
                elif result.status.judged:
                    traced[index] = [cell.model, cell.property, result.seconds, defaultdict(list)]
        for number, file, line in map(str.split, (folder / "log").read_text().splitlines()):
            if int(number) in traced:
                traced[int(number)][3][str(Path(file).relative_to(package))].append(int(line))
    TRACE_FOLDER.mkdir(parents=True, exist_ok=True)
    areas[0]["trace"].write_text(json.dumps(list(traced.values())))


def find_mutants(area: Area) -> tuple[list[bool], list[Mutant]]:
    """Return whether each statement in the area is executed, and all of the area's mutants."""
    traced = sorted(json.loads(area["trace"].read_text()), key=lambda entry: entry[2])
    covered, mutants, area_cells = [], [], cells_of(area)
    for file, pattern in area["code"].items():
        lines_by_cell = {
            Cell(model, area["runtime"], id): set(lines.get(file, ())) for model, id, _, lines in traced
        }
        source = (package_folder(area["runtime"]) / file).read_text()
        for statement in sites.mutable_statements(ast.parse(source)):
            if not re.search(pattern, statement.function) or re.search(area["skip"], statement.function):
                continue
            lines = statement.lines
            cells = [cell for cell in lines_by_cell if not lines_by_cell[cell].isdisjoint(lines)]
            covered.append(bool(cells))
            models = {cell.model for cell in cells} if area.get("once") else set()
            cells = [
                cell
                for cell in area_cells
                if cell in cells or (cell.model in models and cell in lines_by_cell)
            ] or cells
            for kind, node, text in sites.mutations(statement):
                span = (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
                mutants.append(
                    Mutant(area, file, statement.function, kind, span, ast.unparse(node), text, cells)
                )
    return covered, mutants


def first_failing_cell(mutant: Mutant) -> str:
    """Describe the first cell that fails with this mutant. Returns "" if the mutant survives."""
    if not mutant.cells:
        return ""
    source = (package_folder(mutant.area["runtime"]) / mutant.file).read_text()
    changed = {mutant.file: sites.replace_span(source, mutant.span, mutant.after)}
    with private_session(mutant.area["runtime"], changed) as (session, _):
        for cell in mutant.cells:
            if (result := session.judge(cell)).status in FAILING_STATUSES:
                return f"{result.status} in {cell.property} on {cell.model}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--count", type=int, default=70, help="number of mutants, spread evenly over the areas"
    )
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="run only the sampled mutants whose id matches"
    )
    parser.add_argument(
        "--trace", action="store_true", help="measure coverage again, after changing the suite"
    )
    parser.add_argument("--scope", choices=["scope", "ports"], default="scope", help="a file in mutation/")
    arguments = parser.parse_args()
    areas = read_areas(arguments.scope)
    equivalent = tomllib.loads((MUTATION_FOLDER / "equivalent.toml").read_text())
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        untraced = {area["runtime"] for area in areas if arguments.trace or not area["trace"].exists()}
        list(pool.map(partial(record_coverage, arguments.scope), untraced))
        shuffled, generator = [], random.Random(arguments.seed)
        for area in areas:
            covered, mutants = find_mutants(area)
            print(f"{area['runtime']} {area['name']}: {sum(covered)} of {len(covered)} statements run")
            shuffled.append(iter(generator.sample(mutants, len(mutants))))
        sample = [next(area_mutants) for area_mutants in islice(cycle(shuffled), arguments.count)]
        sample = [mutant for mutant in sample if re.search(arguments.only, mutant.id)]
        tally = Counter[str]()
        for mutant, caught in zip(sample, pool.map(first_failing_cell, sample), strict=True):
            if caught:
                outcome = caught.partition(" ")[0]  # its cell's status: fail or error
            elif mutant.id in equivalent:
                outcome = "equivalent"
            else:
                outcome = "survived" if mutant.cells else "never run"
            tally[outcome] += 1
            change = f"{mutant.before}  ->  {mutant.after}"
            print(f"{outcome:11}{mutant.id} in {mutant.function}: {caught or change}", flush=True)
    counted = tally.total() - tally["equivalent"]
    print(dict(tally), f"Of {counted}, {tally['fail']} gave a finding, and {tally['error']} only an error.")


if __name__ == "__main__":
    main()
