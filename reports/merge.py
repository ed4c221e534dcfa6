"""Reads result files, and merges those of many jobs into one run."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_same_file, read_json, write_atomically
from llm_conformance.reports.redaction import anonymized_path_name
from llm_conformance.reports.results import Outcomes, Result, Run, Status, worst
from llm_conformance.reports.severity import severity_of
from llm_conformance.reports.text import truncate_with_ellipsis

RESULTS_FILENAME = "results.json"
BUILT_MODEL_SUBFOLDER = "made"  # the folder of a bundle that its make_model.py fills


def read_result_files(paths: Iterable[Path], skip: Path | None = None) -> dict[Path, Run]:
    """Each path is a result file, a folder that holds one, or a folder of such folders.

    `skip` is the output folder: an earlier merged report in it is not read as an input.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if (path / RESULTS_FILENAME).is_file() and not (skip and is_same_file(path, skip)):
            found = [path / RESULTS_FILENAME]
        elif path.is_dir():
            found = sorted(path.rglob(RESULTS_FILENAME))
            found = [file for file in found if not (skip and _is_earlier_merged_report(skip, file))] or found
        if not found:
            raise UsageError(f"There is no {RESULTS_FILENAME} in {path}.")
        files |= {Path(os.path.realpath(file)): file for file in found}
    return {file: _read_result_file(file) for file in files.values()}


def _read_result_file(file: Path) -> Run:
    """Also migrates the files of earlier releases, which had absolute paths and no severities."""
    data = read_json(file, "results")
    run = Run.from_json(data)
    for result, stored_result in zip(run.results, data["results"], strict=True):
        result.model = anonymized_path_name(result.model)
        for finding, stored_finding in zip(result.findings, stored_result["findings"], strict=True):
            if "severity" not in stored_finding:
                finding.severity = severity_of(result, finding)
    return run


def _is_earlier_merged_report(folder: Path, file: Path) -> bool:
    return (
        is_same_file(file, folder / RESULTS_FILENAME) and "merged_files" in _read_result_file(file).settings
    )


def merge_runs(runs: Iterable[Run]) -> Run:
    runs = list(runs)
    cells: dict[tuple[str, str, str | None, str], Result] = {}
    for run in runs:
        for result in run.results:
            key = (result.model, result.runtime, result.runtime_version, result.property)
            cells[key] = _merge_results_of_same_cell(cells[key], result) if key in cells else result
    # A cell that is missing in one job is dropped if another job ran it.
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


def describe_missing_or_repeated_shards(runs: Iterable[Run]) -> Iterator[str]:
    """A sentence for each sharded run that has a missing or a repeated shard."""
    counts: dict[tuple[str, str, int], Counter[int]] = defaultdict(Counter)
    runtimes: dict[tuple[str, str, int], set[str]] = defaultdict(set)
    for run in runs:
        if found := re.fullmatch(r"(\d{1,6})/([1-9]\d{0,5})", str(run.settings.get("shard"))):
            system = str(run.settings.get("platform", "")).partition("-")[0]
            run_key = str(run.settings.get("shard_of", "")), system, int(found[2])
            counts[run_key][int(found[1])] += 1
            runtimes[run_key] |= {result.runtime for result in run.results}
    for run_key, count in counts.items():
        digest, system, total = run_key
        # Files of earlier releases do not say which run they belong to, so they may be several whole runs.
        allowed = 1 if digest else max(1, min(count[number] for number in range(1, total + 1)))
        names = ", ".join(sorted(runtimes[run_key]))
        of_run = f"of {total} of the run of {names} on {system or 'one platform'}"
        if missing := [str(number) for number in range(1, total + 1) if not count[number]]:
            yield f"Missing: shard {truncate_with_ellipsis(', '.join(missing))} {of_run}."
        if repeated := [str(number) for number in sorted(count) if count[number] > allowed]:
            yield f"Given more than once: shard {', '.join(repeated)} {of_run}."


def _merge_results_of_same_cell(first: Result, second: Result) -> Result:
    """Merges a cell that two jobs ran, for example on two platforms. A pass never hides a failure."""
    status = worst([first.status, second.status])
    seen = [(f.status, f.claim, f.ways, f.input) for f in first.findings]
    failing = {id for finding in first.findings + second.findings for id in finding.failing}
    counts = [result.outcomes for result in (first, second) if result.outcomes]
    return replace(
        first if first.status is status else second,
        cases=first.cases + second.cases,
        seconds=round(first.seconds + second.seconds, 3),
        findings=first.findings
        + [f for f in second.findings if (f.status, f.claim, f.ways, f.input) not in seen],
        notes=list(dict.fromkeys(first.notes + second.notes)),
        protocols=sorted({*first.protocols, *second.protocols}),
        measurements=list(dict.fromkeys(first.measurements + second.measurements)),
        usage=dict(Counter(first.usage) + Counter(second.usage)),
        stale=list(dict.fromkeys(first.stale + second.stale)),
        held_inputs=[id for id in dict.fromkeys(first.held_inputs + second.held_inputs) if id not in failing],
        outcomes=sum(counts, Outcomes()) if counts else None,
    )


def find_repro_folder(root: Path, repro: str | None) -> Path | None:
    """A finding's bundle, if it is there. A result file can point only at a folder in its own repro/."""
    if not repro or not re.fullmatch(r"repro/\w[\w.-]{0,200}", repro):
        return None
    script = root / repro / "repro.py"
    return script.parent if script.is_file() and script.resolve().is_relative_to(root.resolve()) else None


def copy_repro_folders(run: Run, root: Path, out: Path) -> None:
    """Copy a run's bundles from `root` to `out`. A finding whose bundle is gone no longer names it."""
    for finding in [finding for result in run.results for finding in result.findings if finding.repro]:
        folder = find_repro_folder(root, finding.repro)
        if folder is None:
            finding.repro, finding.repro_note = None, "The repro folder was not found next to results.json."
        elif root.resolve() != out.resolve():
            for file in [*folder.rglob("*"), folder.with_name(f"{folder.name}.zip")]:
                # A model that make_model.py has built there may hold a licensed vocabulary.
                if (
                    file.is_file()
                    and not file.is_symlink()
                    and folder / BUILT_MODEL_SUBFOLDER not in file.parents
                ):
                    write_atomically(out / file.relative_to(root), file.read_bytes())
