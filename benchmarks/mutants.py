"""Plants one-line bugs in private copies of the Python runtimes, and counts those that turn a run red.

A first run traces the unchanged copies, which gives the coverage. A mutant then meets only the cells that
run its line. One that no cell runs survives unseen. docs/mutants.md has the figures.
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
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

from mutation import sites

from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import select
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.reports.results import Status

HERE = Path(__file__).resolve().parent / "mutation"
SCOPE = tomllib.loads((HERE / "scope.toml").read_text())
TRACES = HERE.parents[1] / "build" / "mutants"
RED = (Status.FAIL, Status.ERROR)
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


def installed(runtime: str) -> Path:
    spec = importlib.util.find_spec(runtime.replace("-", "_"))
    assert spec and spec.origin, f"{runtime} is not installed"
    return Path(spec.origin).parent


@contextlib.contextmanager
def private_session(
    runtime: str, changed: dict[str, str], trace: bool = False
) -> Iterator[tuple[Session, Path]]:
    """A session in which the runtime is a tree of links, but for the changed files."""
    with tempfile.TemporaryDirectory() as name:
        folder, original = Path(name), installed(runtime)
        shutil.copytree(original, folder / original.name, copy_function=os.symlink)
        for file, source in changed.items():
            (folder / original.name / file).unlink()
            (folder / original.name / file).write_text(source)
        if trace:
            shutil.copy(HERE / "sitecustomize.py", folder)
        # Servers are started with `sys.executable`, and inherit the variables.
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
    ids = [id for name in area["properties"] for id in select([name])]
    return [Cell(model, area["runtime"], id) for model in area["models"] for id in ids]


def trace(runtime: str) -> None:
    """Write, for each green cell, its seconds and the lines that it ran."""
    areas = [area for area in SCOPE["area"] if area["runtime"] == runtime]
    cells = sorted(dict.fromkeys(cell for area in areas for cell in cells_of(area)), key=lambda c: c.model)
    with private_session(runtime, {}, trace=True) as (session, folder):
        package = folder / installed(runtime).name
        (folder / "files").write_text("\n".join(str(package / file) for a in areas for file in a["code"]))
        (folder / "log").touch()
        traced: dict[int, Any] = {}
        with (folder / "cell").open("wb", buffering=0) as current:
            for index, cell in enumerate(cells):
                os.pwrite(current.fileno(), bytes([index]), 0)
                if (result := session.judge(cell)).status in RED:
                    print(f"left out, as it is red with no bug planted: {cell}", file=sys.stderr)
                elif result.status.judged:
                    traced[index] = [cell.model, cell.property, result.seconds, defaultdict(list)]
        for number, file, line in map(str.split, (folder / "log").read_text().splitlines()):
            if int(number) in traced:
                traced[int(number)][3][str(Path(file).relative_to(package))].append(int(line))
    TRACES.mkdir(parents=True, exist_ok=True)
    (TRACES / f"{runtime}.json").write_text(json.dumps(list(traced.values())))


def survey(area: Area) -> tuple[list[bool], list[Mutant]]:
    """Whether each statement of the area is run, and every mutant that it has."""
    traced = sorted(json.loads((TRACES / f"{area['runtime']}.json").read_text()), key=lambda each: each[2])
    covered, mutants, own = [], [], cells_of(area)
    for file, pattern in area["code"].items():
        ran = {Cell(model, area["runtime"], id): set(lines.get(file, ())) for model, id, _, lines in traced}
        source = (installed(area["runtime"]) / file).read_text()
        for each in sites.statements(ast.parse(source)):
            if not re.search(pattern, each.function) or re.search(SCOPE["skip"], each.function):
                continue
            lines = each.lines
            cells = [cell for cell in ran if not ran[cell].isdisjoint(lines)]
            covered.append(bool(cells))
            models = {cell.model for cell in cells} if area.get("once") else set()
            cells = [cell for cell in own if cell in cells or (cell.model in models and cell in ran)] or cells
            for kind, node, text in sites.mutations(each):
                span: Any = tuple(
                    getattr(node, f"{end}{key}") for end in ("", "end_") for key in ("lineno", "col_offset")
                )
                mutants.append(Mutant(area, file, each.function, kind, span, ast.unparse(node), text, cells))
    return covered, mutants


def caught_by(mutant: Mutant) -> str:
    """The first cell that is red, or nothing."""
    source = (installed(mutant.area["runtime"]) / mutant.file).read_text()
    changed = {mutant.file: sites.replaced(source, mutant.span, mutant.after)}
    with (
        private_session(mutant.area["runtime"], changed) if mutant.cells else contextlib.nullcontext() as made
    ):
        for cell in mutant.cells:
            if made and (result := made[0].judge(cell)).status in RED:
                return f"{result.status} in {cell.property} on {cell.model}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=70, help="spread evenly over the areas")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the sampled mutants' ids")
    parser.add_argument("--trace", action="store_true", help="again, after a change to the suite")
    arguments = parser.parse_args()
    equivalent = tomllib.loads((HERE / "equivalent.toml").read_text())
    with ProcessPoolExecutor(max_tasks_per_child=1) as pool:
        runtimes = dict.fromkeys(area["runtime"] for area in SCOPE["area"])
        list(pool.map(trace, [r for r in runtimes if arguments.trace or not (TRACES / f"{r}.json").exists()]))
        shuffled, generator = [], random.Random(arguments.seed)
        for area in SCOPE["area"]:
            covered, mutants = survey(area)
            print(f"{area['runtime']} {area['name']}: {sum(covered)} of {len(covered)} statements run")
            shuffled.append(iter(generator.sample(mutants, len(mutants))))
        sample = [next(each) for each in islice(cycle(shuffled), arguments.count)]
        sample = [each for each in sample if re.search(arguments.only, each.id)]
        tally = Counter[str]()
        for mutant, caught in zip(sample, pool.map(caught_by, sample), strict=True):
            survived = (
                "equivalent" if mutant.id in equivalent else "survived" if mutant.cells else "never run"
            )
            tally[outcome := "caught" if caught else survived] += 1
            change = f"{mutant.before}  ->  {mutant.after}"
            print(f"{outcome:11}{mutant.id} in {mutant.function}: {caught or change}", flush=True)
    print(dict(tally), f"{tally['caught']} of {tally.total() - tally['equivalent']} caught")


if __name__ == "__main__":
    main()
