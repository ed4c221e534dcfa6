"""--fix: writes corrected copies of a model's small files, and checks the model again with them."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from llm_conformance.adapters.registry import FILES_RUNTIME
from llm_conformance.harness.destinations import raise_if_inside_model_folder
from llm_conformance.harness.fix.copies import EditedModelFiles
from llm_conformance.harness.fix.output import replace_corrected_files
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.results import Finding, Result, Status, totals
from llm_conformance.reports.text import truncate_with_ellipsis

# One fault can hide another: a missing stop id for tool calls is found only once ordinary turns stop.
MAX_FIX_ROUNDS = 4


@dataclass
class FixReport:
    folder: Path
    written_files: list[str] = field(default_factory=list)
    deleted_files: list[str] = field(default_factory=list)  # left in the folder by an earlier --fix
    fixed_findings: list[Finding] = field(default_factory=list)
    diff: list[str] = field(default_factory=list)
    results_after_fix: list[Result] = field(default_factory=list)  # of the `files` runtime only

    def terminal_lines(self) -> Iterator[str]:
        if self.deleted_files:
            yield (
                f"--fix deleted {', '.join(self.deleted_files)}, which an earlier run wrote to {self.folder}."
            )
        if not self.written_files:
            yield (
                "--fix wrote nothing: it found no fault in the model's config, tokenizer or template files "
                "that it can correct automatically."
            )
            return
        yield f"--fix wrote {', '.join(self.written_files)} to {self.folder}, to correct these faults:"
        for finding in self.fixed_findings:
            if assumption := (finding.fix or {}).get("assumes"):
                yield f"  {finding.headline} The fix assumes that {assumption}."
            else:
                yield f"  {finding.headline}"
        yield from ["", *(truncate_with_ellipsis(line, 300) for line in self.diff), ""]
        judged = [result for result in self.results_after_fix if result.status is not Status.UNSUPPORTED]
        yield f"With the corrected files, the checks on the model's files give {totals(judged)}."
        for result in judged:
            for finding in result.findings:
                yield f"  {finding.status}  {result.property}: {finding.headline}"
            if result.status is Status.ERROR:
                yield f"  error  {result.property}: {result.reason}"
        yield (
            "The model's folder was not changed. Copy the corrected files into it, and run the check again "
            "on your runtimes."
        )


def validate_fix_folder(options: Options) -> None:
    """Raises UsageError if the --fix path is a file, or is inside a model's folder."""
    assert options.fix
    raise_if_inside_model_folder("--fix", options.fix, [*options.models, options.base, options.source])
    if options.fix.exists() and not options.fix.is_dir():
        raise UsageError(f"--fix takes a folder, but {options.fix} is a file.")


def write_fixes(options: Options, folder: Path | None) -> FixReport:
    """`folder` is the model's folder, or None if it has none, as with a GGUF."""
    assert options.fix
    report = FixReport(options.fix)
    if folder is None:
        return replace(report, deleted_files=replace_corrected_files(options.fix, {}))
    validate_fix_folder(replace(options, models=(str(folder),)))
    edited = EditedModelFiles(folder)
    with tempfile.TemporaryDirectory() as scratch:
        recheck = replace(
            options, out=Path(scratch), baseline=None, gguf=None, source=None, known=(), no_known=True
        )
        with Session(recheck) as session:
            for round in range(MAX_FIX_ROUNDS + 1):
                model = _build_corrected_folder(edited, Path(scratch) / str(round))
                cells = [
                    Cell(str(model), FILES_RUNTIME, id) for id in select_property_ids(options.properties)
                ]
                report.results_after_fix = [session.judge(cell, bundles=False) for cell in cells]
                if round == MAX_FIX_ROUNDS or not (fixed := _apply_fixes(edited, report.results_after_fix)):
                    break
                report.fixed_findings += fixed
    report.deleted_files = replace_corrected_files(options.fix, edited.changed_files())
    return replace(report, written_files=list(edited.changed_files()), diff=list(edited.diff()))


def _apply_fixes(edited: EditedModelFiles, results: list[Result]) -> list[Finding]:
    """Returns the findings whose fix changed a file."""
    # Restoring the base model's value takes priority over any other value that would work.
    results = sorted(results, key=lambda result: not result.property.startswith("base."))
    findings = [finding for result in results for finding in result.findings]
    return [finding for finding in findings if finding.fix and edited.apply(finding.fix["edits"])]


def _build_corrected_folder(edited: EditedModelFiles, out: Path) -> Path:
    """Fills `out` with the corrected files, and with links to all of the model's other files."""
    out.mkdir()
    for name, content in edited.changed_files().items():
        (out / name).write_bytes(content)
    for file in edited.folder.iterdir():
        if not (out / file.name).exists():
            (out / file.name).symlink_to(file.absolute())
    return out
