"""--fix: writes corrected copies of a model's small files, and judges the model again with them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from llm_conformance.adapters.registry import FILES
from llm_conformance.harness.destinations import require_outside_models
from llm_conformance.harness.fix.copies import Copies
from llm_conformance.harness.fix.output import replace_fixes
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import select
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.results import Finding, Result, Status, totals
from llm_conformance.reports.text import shortened

MOST_ROUNDS = 4  # a fault can hide another, as a turn's missing stop hides that of a tool call


@dataclass
class Fixed:
    folder: Path
    files: list[str] = field(default_factory=list)  # the names of those that were written
    deleted: list[str] = field(default_factory=list)  # those of an earlier run
    mended: list[Finding] = field(default_factory=list)
    diff: list[str] = field(default_factory=list)
    after: list[Result] = field(default_factory=list)  # the cells of `files`, with the copies in place

    def lines(self) -> Iterator[str]:
        if self.deleted:
            yield f"--fix deleted {', '.join(self.deleted)}, which an earlier run wrote to {self.folder}."
        if not self.files:
            yield "--fix wrote nothing: no fault of this model's small files has one right answer."
            return
        yield f"--fix wrote {', '.join(self.files)} to {self.folder}, for:"
        for finding in self.mended:
            assumes = (finding.fix or {}).get("assumes")
            yield f"  {finding.headline}" + f" The fix assumes that {assumes}." * bool(assumes)
        yield from ["", *(shortened(line, 300) for line in self.diff), ""]
        judged = [result for result in self.after if result.status is not Status.UNSUPPORTED]
        yield f"With those in place of its own, the model's files give {totals(judged)}."
        for result in judged:
            yield from (f"  {each.status}  {result.property}: {each.headline}" for each in result.findings)
            yield from [f"  error  {result.property}: {result.reason}"] * (result.status is Status.ERROR)
        yield "The model's folder is unchanged: copy them into it, and check it again on your runtimes."


def require_apart(options: Options) -> None:
    """Before anything is judged."""
    assert options.fix
    require_outside_models("--fix", options.fix, [*options.models, options.base])
    if options.fix.exists() and not options.fix.is_dir():
        raise UsageError(f"--fix takes a folder, and {options.fix} is a file.")


def write_fixes(options: Options, folder: Path | None) -> Fixed:
    """`folder` has the model's files."""
    assert options.fix
    fixed = Fixed(options.fix)
    if folder is None:
        return replace(fixed, deleted=replace_fixes(options.fix, {}))
    require_apart(replace(options, models=(str(folder),)))
    copies = Copies(folder)
    with tempfile.TemporaryDirectory() as scratch:
        alone = replace(options, out=Path(scratch), baseline=None, gguf=None, known=(), no_known=True)
        with Session(alone) as session:
            for round in range(MOST_ROUNDS + 1):
                model = _overlay(copies, Path(scratch) / str(round))
                cells = [Cell(str(model), FILES, id) for id in select(options.properties)]
                fixed.after = [session.judge(cell, bundles=False) for cell in cells]
                # What the base had goes before what merely works.
                results = sorted(fixed.after, key=lambda result: not result.property.startswith("base."))
                findings = [each for result in results for each in result.findings if round < MOST_ROUNDS]
                if not (
                    mended := [each for each in findings if each.fix and copies.apply(each.fix["edits"])]
                ):
                    break
                fixed.mended += mended
    fixed.deleted = replace_fixes(options.fix, copies.changed())
    return replace(fixed, files=list(copies.changed()), diff=list(copies.diff()))


def _overlay(copies: Copies, out: Path) -> Path:
    """A folder of links to the model's files, but for those that are corrected."""
    out.mkdir()
    for name, content in copies.changed().items():
        (out / name).write_bytes(content)
    for file in copies.folder.iterdir():
        if not (out / file.name).exists():
            (out / file.name).symlink_to(file.absolute())
    return out
