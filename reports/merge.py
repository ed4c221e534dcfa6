"""Reads result files, and merges those of many jobs into one run."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import read_json, write_atomically
from llm_conformance.reports.results import Result, Run, Status, worst

MADE = "made"  # the folder of a bundle that its make_model.py fills


def read_runs(paths: Iterable[Path], skip: Path | None = None) -> dict[Path, Run]:
    """Each path is a result file, a folder that holds one, or a folder of such folders.

    The search of a folder leaves out `skip`, which is where an earlier merge of the same files went.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if (path / "results.json").is_file() and path != skip:
            found = [path / "results.json"]
        elif path.is_dir():
            found = sorted(path.rglob("results.json"))
            found = [f for f in found if not (skip and f.parent.resolve() == skip.resolve())] or found
        if not found:
            raise UsageError(f"There is no results.json in {path}.")
        files |= {file.resolve(): file for file in found}
    return {file: Run.from_json(read_json(file, "results")) for file in files.values()}


def merge(runs: Iterable[Run]) -> Run:
    runs = list(runs)
    cells: dict[tuple[str, str, str | None, str], Result] = {}
    for run in runs:
        for result in run.results:
            key = (result.model, result.runtime, result.runtime_version, result.property)
            cells[key] = _combined(cells[key], result) if key in cells else result
    # That one job lacked a runtime or a model is no news if another job had it.
    present = {(r.model, r.runtime, r.property) for r in cells.values() if r.status is not Status.MISSING}
    results = [
        r
        for r in cells.values()
        if r.status is not Status.MISSING or (r.model, r.runtime, r.property) not in present
    ]
    shared = {k: v for k, v in runs[0].settings.items() if all(run.settings.get(k) == v for run in runs)}
    rules = {id: text for run in runs for id, text in run.rules.items()}
    unread = list(dict.fromkeys(model for run in runs for model in run.unread))
    return Run(results, rules, shared, any(run.partial for run in runs), unread)


def _combined(first: Result, second: Result) -> Result:
    """One cell that two jobs ran, say on two platforms. A pass in one never hides a failure in the other."""
    status = worst([first.status, second.status])
    seen = [(f.status, f.claim, f.ways, f.input) for f in first.findings]
    return replace(
        first if first.status is status else second,
        cases=first.cases + second.cases,
        seconds=round(first.seconds + second.seconds, 3),
        findings=first.findings
        + [f for f in second.findings if (f.status, f.claim, f.ways, f.input) not in seen],
        notes=list(dict.fromkeys(first.notes + second.notes)),
        stale=list(dict.fromkeys(first.stale + second.stale)),
    )


def bundle_folder(root: Path, repro: str | None) -> Path | None:
    """A finding's bundle, if it is there. A result file can point only at a folder in its own repro/."""
    if not repro or not re.fullmatch(r"repro/\w[\w.-]{0,200}", repro):
        return None
    script = root / repro / "repro.py"
    return script.parent if script.is_file() and script.resolve().is_relative_to(root.resolve()) else None


def gather_bundles(run: Run, root: Path, out: Path) -> None:
    """Copy a run's bundles from `root` to `out`. A finding whose bundle is gone no longer names it."""
    for finding in [finding for result in run.results for finding in result.findings if finding.repro]:
        folder = bundle_folder(root, finding.repro)
        if folder is None:
            finding.repro, finding.repro_note = None, "Its bundle was not beside the result file."
        elif root.resolve() != out.resolve():
            for file in [*folder.rglob("*"), folder.with_name(f"{folder.name}.zip")]:
                # What make_model.py made there since may hold a licensed vocabulary.
                if file.is_file() and not file.is_symlink() and folder / MADE not in file.parents:
                    write_atomically(out / file.relative_to(root), file.read_bytes())
