"""The terminal report: new faults, a table by runtime, and one line on coverage. `-v` adds the details."""

import os
import shlex
import shutil
import textwrap
from io import StringIO
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from llm_conformance.reports import coverage
from llm_conformance.reports.causes import FindingGroup, group_findings_by_fault
from llm_conformance.reports.clients import ClientVerdict, client_verdicts
from llm_conformance.reports.comparison import RuntimeSummary, summarize_faults_by_runtime
from llm_conformance.reports.evidence import input_and_output_lines
from llm_conformance.reports.measurements import measurement_lines
from llm_conformance.reports.results import FILES, Result, Run, Severity, Status, runtime_label, totals
from llm_conformance.reports.terminal_matrix import COLOUR_BY_STATUS, print_status_tables
from llm_conformance.reports.text import count_with_plural_noun, escape_unprintable, truncate_with_ellipsis

COLOUR_BY_SEVERITY = {Severity.HIGH: "bold red", Severity.MEDIUM: "yellow", Severity.LOW: "dim"}
# These keep a passing run on one screen.
MAX_SERVERS_WITH_VERDICTS = 6
MAX_WARNING_LINES = 10
MAX_FAULT_LINES_IN_TABLE = 18
MAX_SUGGESTED_LEDGER_ENTRIES_SHOWN = 6


def one_line_status(result: Result) -> str:
    """One line on why a cell did not pass."""
    finding = result.main_finding
    detail = finding.summary if finding else result.reason or ", ".join(result.stale)
    return escape_unprintable(f"{result.status}: {detail}").partition("\n")[0]


def render_terminal_report(run: Run, out: Path, verdict: str, colour: bool, verbose: bool = False) -> str:
    """`verdict` is the reason for a failing exit status, where the counts do not show it."""
    output = StringIO()
    width = shutil.get_terminal_size((140, 0)).columns
    console = Console(
        file=output, force_terminal=colour, width=width, highlight=False, markup=False, emoji=False
    )
    faults = group_findings_by_fault(run.results)
    unlisted = [f for f in faults if f.finding.status is not Status.KNOWN and not f.finding.in_baseline]
    new = [fault for fault in unlisted if fault.finding.status is Status.FAIL]
    warnings = [fault for fault in unlisted if fault.finding.status is Status.WARN]
    if not verbose:
        warnings = _warnings_that_fit_on_screen(warnings, width)

    _print_client_verdicts(console, client_verdicts(run.results), verbose)
    for fault in new:
        _print_fault(console, fault, out, verbose)
    if new:
        _print_next_steps(console, new, verbose)
    _print_runtime_table(console, summarize_faults_by_runtime(run.results, faults), new + warnings, verbose)
    for warning in warnings:
        _print_fault(console, warning, out, verbose)
    if measured := measurement_lines(run.results):
        console.print()
        console.print(escape_unprintable("\n".join(measured)), soft_wrap=True)
    if verbose:
        print_status_tables(console, run.results)
    # When a run fails because it judged too little, the reader needs the reasons without asking.
    has_error = any(result.status is Status.ERROR for result in run.results)
    judged_too_little = bool(verdict) and not (new or has_error or run.partial or run.settings.get("strict"))
    _print_errors_skips_and_notes(
        console, run.results, all_reasons=verbose or judged_too_little, notes=verbose
    )
    if run.results:
        _print_totals(console, run, out, verbose)
    if new:
        console.print(
            f"{count_with_plural_noun(len(new), 'new fault')}, described at the top.", style="bold red"
        )
    if verdict:
        console.print(escape_unprintable(verdict), style="bold red", soft_wrap=True)
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _print_client_verdicts(console: Console, verdicts: list[ClientVerdict], verbose: bool) -> None:
    """One line for each server and model, and one more for each client that breaks."""
    by_server = [
        (server, list(own)) for server, own in groupby(verdicts, lambda each: (each.runtime, each.model))
    ]
    if len(by_server) > MAX_SERVERS_WITH_VERDICTS and not verbose:
        return
    if verdicts:
        console.print("\nWill my client work?", style="bold")
    for (runtime, model), own in by_server:
        summary = "; ".join(f"{verdict.client}: {verdict.status}" for verdict in own)
        console.print(escape_unprintable(f"{runtime}, {model}  {summary}"), soft_wrap=True)
        shown = [each for each in own if each.detail and (verbose or each.status in ("breaks", "works"))]
        for detail in dict.fromkeys(verdict.detail for verdict in shown):
            clients = ", ".join(verdict.client for verdict in shown if verdict.detail == detail)
            line = Text(escape_unprintable(f"  {clients}: {detail}").replace("\n", " "))
            if not verbose:
                line.truncate(console.width, overflow="ellipsis")
            console.print(line, soft_wrap=True)


def _fault_description(fault: FindingGroup) -> str:
    finding = fault.finding
    return escape_unprintable(" ".join(filter(None, [finding.summary, *finding.narrowed, finding.effect])))


def _warnings_that_fit_on_screen(warnings: list[FindingGroup], width: int) -> list[FindingGroup]:
    """The others get at most one line, in the table."""
    lines = 0
    for index, warning in enumerate(warnings):
        paragraphs = _fault_description(warning).split("\n")
        lines += 2 + sum(len(textwrap.wrap(text, max(width - 4, 1))) or 1 for text in paragraphs)
        if lines > MAX_WARNING_LINES:
            return warnings[:index]
    return warnings


def _print_fault(console: Console, fault: FindingGroup, out: Path, verbose: bool) -> None:
    result, finding = fault.result, fault.finding
    is_warning = finding.status is Status.WARN
    where = f"  {result.property}  {runtime_label(result)}  {result.model}"
    if is_warning:
        where += "  (warning)"
    console.print()
    console.print(
        Text.assemble(
            (fault.severity.upper(), COLOUR_BY_SEVERITY[fault.severity]), escape_unprintable(where)
        ),
        soft_wrap=True,
    )
    console.print(Padding(Text(_fault_description(fault)), (0, 2)))
    if is_warning and not verbose:
        return
    for name, value in _fault_detail_rows(fault, out):
        console.print(Text.assemble((f"  {name:11}", "dim"), escape_unprintable(value)), soft_wrap=True)
    if verbose:
        _print_suggested_ledger_entries(console, fault)


def _fault_detail_rows(fault: FindingGroup, out: Path) -> list[tuple[str, str]]:
    result, finding = fault.result, fault.finding
    rows = list(input_and_output_lines(finding).items())
    if finding.call not in finding.summary:
        rows.insert(0, ("call", finding.call))
    if finding.count > 1:
        rows.append(("failed on", f"{finding.count:,} inputs"))
    other_cells = dict.fromkeys(
        cell.property if cell.model == result.model else f"{cell.property} of {cell.model}"
        for cell in (occurrence.result for occurrence in fault.occurrences)
        if cell is not result
    )
    rows.append(("also in", truncate_with_ellipsis(", ".join(other_cells))))
    if finding.fix:
        rows.append(("fix", "Add --fix DIR to get a corrected copy of the file."))
    if finding.repro:
        script = _path_relative_to_cwd_if_inside(out / finding.repro / "repro.py")
        rows.append(("repro", shlex.join([script, *finding.repro_arguments])))
    rows += [("note", note) for note in [finding.repro_note, *result.notes]]
    return [(name, value) for name, value in rows if value]


def _print_suggested_ledger_entries(console: Console, fault: FindingGroup) -> None:
    entries = list(
        dict.fromkeys(filter(None, (occurrence.finding.entry for occurrence in fault.occurrences)))
    )
    if not entries:
        return
    console.print(
        "  To accept this fault, save the TOML below in a file and pass it to --known:", soft_wrap=True
    )
    text = escape_unprintable("\n".join(entries[:MAX_SUGGESTED_LEDGER_ENTRIES_SHOWN]).rstrip())
    console.print(textwrap.indent(text, "    "), style="dim", soft_wrap=True)
    if len(entries) > MAX_SUGGESTED_LEDGER_ENTRIES_SHOWN:
        console.print(
            f"  results.json has {len(entries) - MAX_SUGGESTED_LEDGER_ENTRIES_SHOWN} more suggested "
            "entries for --known."
        )


def _print_next_steps(console: Console, new: list[FindingGroup], verbose: bool) -> None:
    steps = []
    if any(fault.result.runtime == FILES for fault in new):
        steps.append("Correct the model's files as described above.")
    if any(fault.result.runtime == "url" for fault in new):
        steps.append("Check the server's settings and model files first.")
    if any(fault.result.runtime != FILES for fault in new):
        steps.append(
            "For a fault in a runtime, run its repro script and attach it to a bug report for that runtime."
        )
    entries = "the ledger entries above" if verbose else "the ledger entries that -v prints"
    steps.append(f"To accept faults for now, pass a copy of results.json to --baseline, or use {entries}.")
    console.print()
    console.print(Text.assemble(("What to do: ", "bold"), " ".join(steps)))


def _print_runtime_table(
    console: Console, runtimes: list[RuntimeSummary], described: list[FindingGroup], verbose: bool
) -> None:
    """Each runtime's row is followed by its worst faults, except those that are `described` in full."""
    runtimes = [runtime for runtime in runtimes if runtime.judged or runtime.faults]
    if not runtimes:
        return
    width = max(len("Runtime"), *(len(escape_unprintable(runtime.label)) for runtime in runtimes))
    console.print()
    console.print(f"{'Runtime':{width}}  Cells judged  High  Medium  Low", style="bold", soft_wrap=True)
    with_faults = sum(bool(runtime.faults) for runtime in runtimes)
    limit = None if verbose else max(1, MAX_FAULT_LINES_IN_TABLE // max(1, with_faults))
    for runtime in runtimes:
        row = Text(
            f"{escape_unprintable(runtime.label):{width}}  {f'{runtime.judged}/{len(runtime.cells)}':>12}"
        )
        for severity in Severity:
            count = runtime.count(severity)
            row.append(f"  {count or '-':>{len(severity)}}", COLOUR_BY_SEVERITY[severity] if count else "dim")
        console.print(row, soft_wrap=True)
        for fault in [fault for fault in runtime.faults if fault not in described][:limit]:
            _print_fault_line(console, fault, verbose)


def _print_fault_line(console: Console, fault: FindingGroup, verbose: bool) -> None:
    finding, known = fault.finding, fault.finding.known or {}
    properties = ", ".join(fault.properties) if verbose else fault.result.property
    if finding.in_baseline:
        properties += " (in the baseline)"
    elif finding.status is Status.WARN:
        properties += " (warning)"
    text = f"{properties}: {finding.headline}"
    if verbose and known:
        text += f" [{known['id']}] {known.get('upstream') or ''}"
    line = Text.assemble(
        (f"  {fault.severity:7}", COLOUR_BY_SEVERITY[fault.severity]),
        escape_unprintable(text).replace("\n", " "),
    )
    if not verbose:
        line.truncate(console.width, overflow="ellipsis")
    console.print(line, soft_wrap=True)


def _print_errors_skips_and_notes(
    console: Console, results: list[Result], all_reasons: bool, notes: bool
) -> None:
    """Errors, missing runtimes and stale ledger entries are always shown. Each remark is printed once."""
    remarks = [("note", note) for result in results for note in result.notes] if notes else []
    has_several_models = len({result.model for result in results}) > 1
    for omission in coverage.group_unjudged_cells_by_reason(results):
        if all_reasons or omission.label in (Status.ERROR, Status.MISSING):
            where = f"{omission.where}, for {omission.models}" if has_several_models else omission.where
            remarks.append((omission.label, f"{omission.reason}  [{where}]"))
    remarks += [
        (Status.FIXED, f"The known fault {entry} no longer occurs in {runtime_label(result)}.")
        for result in results
        for entry in result.stale
    ]
    if remarks:
        console.print()
    width = max((len(label) for label, _ in remarks), default=0)
    for label, remark in dict.fromkeys(remarks):
        style = COLOUR_BY_STATUS.get(label, "dim")
        console.print(
            Text.assemble((f"{label:{width}}  ", style), escape_unprintable(remark)), soft_wrap=True
        )


def _print_totals(console: Console, run: Run, out: Path, verbose: bool) -> None:
    console.print()
    console.print(coverage.coverage_summary_line(run.results), soft_wrap=True)
    console.print(
        escape_unprintable(f"{totals(run.results)}; seed {run.settings.get('seed')}."), style="bold"
    )
    console.print(
        escape_unprintable(f"Full report: {_path_relative_to_cwd_if_inside(out / 'report.html')}"),
        soft_wrap=True,
    )
    if not verbose:
        console.print(
            "-v shows every fault, the status of each check, what was not tested, and any stand-in models."
        )


def _path_relative_to_cwd_if_inside(path: Path) -> str:
    """The path relative to the current folder, if it is inside that."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
