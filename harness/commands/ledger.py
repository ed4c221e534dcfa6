"""`llm-conformance ledger`: the changes to the ledger that some results call for. It edits no file."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from llm_conformance.reports.causes import group_findings_by_fault
from llm_conformance.reports.merge import merge_runs, read_result_files
from llm_conformance.reports.results import Result, Status, runtime_label
from llm_conformance.reports.text import escape_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="+", metavar="RESULTS", type=Path, help="a results.json, or a folder that holds some"
    )


def run(arguments: argparse.Namespace) -> int:
    results = merge_runs(read_result_files(arguments.results).values()).results
    proposals = [*_entries_that_no_longer_fail(results), *_new_entries(results)]
    print(escape_unprintable("\n\n".join(proposals) or _comment("The ledger needs no change.")))
    return 0


def _comment(text: str) -> str:
    """One line, so that no text from a result file can become TOML."""
    return "# " + " ".join(text.split())


def _entries_that_no_longer_fail(results: list[Result]) -> Iterator[str]:
    passing: dict[tuple[str, str], list[Result]] = defaultdict(list)
    failing: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        for entry in result.stale:
            passing[entry, runtime_label(result)].append(result)
        for finding in result.findings:
            if finding.known:
                failing[finding.known["id"], runtime_label(result)].append(result)
    for (entry, release), cells in sorted(passing.items()):
        evidence = f"{entry}: its input passes in {release} on {_models_of(cells)}"
        if still_failing := failing[entry, release]:
            yield _comment(f"Narrow {evidence}, but the fault still occurs on {_models_of(still_failing)}.")
        else:
            yield _comment(
                f'Close {evidence}. End its `versions` with "<{cells[0].runtime_version}", or with the '
                "release that `llm-conformance bisect` names."
            )


def _models_of(cells: list[Result]) -> str:
    return ", ".join(dict.fromkeys(cell.model for cell in cells))


def _new_entries(results: list[Result]) -> Iterator[str]:
    for fault in group_findings_by_fault(results):
        if fault.finding.status is not Status.FAIL:
            continue
        place = f"{runtime_label(fault.result)} on {', '.join(fault.models)}"
        script = f"{fault.finding.repro}/repro.py" if fault.finding.repro else "a script of your own"
        entries = dict.fromkeys(occurrence.finding.entry.strip() for occurrence in fault.occurrences)
        yield "\n".join(
            [
                _comment(f"New in {place} ({fault.severity}): {fault.finding.headline}"),
                _comment(f"Confirm it with {script} before you add it."),
                *filter(None, entries),
            ]
        )
