"""A run as Markdown, for a CI job's summary."""

import re
from collections import defaultdict
from collections.abc import Iterator

from llm_conformance.reports import coverage
from llm_conformance.reports.causes import FindingGroup, group_findings_by_fault
from llm_conformance.reports.clients import client_verdicts
from llm_conformance.reports.comparison import summarize_faults_by_runtime
from llm_conformance.reports.evidence import input_and_output_lines
from llm_conformance.reports.measurements import measurement_lines
from llm_conformance.reports.results import (
    Result,
    Run,
    Severity,
    Status,
    runtime_label,
    stance_of,
    totals,
    worst,
)
from llm_conformance.reports.text import escape_unprintable, truncate_with_ellipsis, url_if_safe_to_link

MARKDOWN_TITLE = "# llm-conformance"
MAX_PER_MODEL_TABLES = 6  # with more models than this, the tiny ones are the rows of a single table
MAX_OTHER_CELLS_LISTED_PER_FAULT = 10
MAX_JOB_SUMMARY_BYTES = 900_000  # GitHub drops a job summary of more than 1 MiB


def inline_code_span(text: str, in_table: bool = False) -> str:
    """The text as a code span, in which nothing is read as markup, a link or a mention."""
    text = escape_unprintable(text).replace("\n", "\\n")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if len(fence) > 1 or not text else ""
    # A table is split into cells before code spans are read, at any bar that has no backslash.
    text = text.replace("\\", "\\\\").replace("|", "\\|") if in_table and "|" in text else text
    return f"{fence}{padding}{text}{padding}{fence}"


def render_markdown(run: Run) -> str:
    cases = sum(result.cases for result in run.results)
    blocks = [MARKDOWN_TITLE, f"{totals(run.results)}; {cases:,} cases."]
    if run.partial:
        blocks.append("**Partial: the run was cut short.**")
    if nothing := coverage.message_if_nothing_judged(run.results):
        blocks.append(f"**{nothing}**")
    blocks += [f"**No tokenizer property was judged for** {inline_code_span(model)}" for model in run.unread]
    blocks.append(coverage.coverage_summary_line(run.results))
    blocks += map(inline_code_span, measurement_lines(run.results))
    faults = group_findings_by_fault(run.results)
    # Sections that need action come first, so that they survive the truncation below.
    blocks += [
        *_clients_section(run),
        *_faults_section(faults, Status.FAIL),
        *_fixed_and_unjudged_sections(run),
        *_runtime_comparison_section(run, faults),
        *_status_tables_section(run),
    ]
    blocks += [*_faults_section(faults, Status.WARN), *_faults_section(faults, Status.KNOWN)]
    blocks += _unjudged_cells_section(run, "## Unsupported, or judged in part", ("unsupported", "in part"))
    size = 0
    for index, block in enumerate(blocks):
        if (size := size + len(block.encode()) + 2) > MAX_JOB_SUMMARY_BYTES:
            blocks[index:] = ["The rest of the report is too long for a CI job summary: see report.html."]
            break
    return "\n\n".join(blocks) + "\n"


def _clients_section(run: Run) -> Iterator[str]:
    rows = [["Server", "Model", "Client", "Verdict", "Why"], ["---"] * 5]
    for each in client_verdicts(run.results):
        runtime, model, detail = (
            inline_code_span(text, in_table=True) for text in (each.runtime, each.model, each.detail)
        )
        rows.append([runtime, model, each.client, each.status, detail if each.detail else ""])
    if len(rows) > 2:
        yield "## Will my client work?"
        yield _format_markdown_table(rows)


def _runtime_comparison_section(run: Run, faults: list[FindingGroup]) -> Iterator[str]:
    rows = [["Runtime", "Cells judged", "High", "Medium", "Low"], ["---"] * 5]
    for runtime in summarize_faults_by_runtime(run.results, faults):
        counts = [str(runtime.count(severity)) for severity in Severity]
        rows.append(
            [
                inline_code_span(runtime.label, in_table=True),
                f"{runtime.judged}/{len(runtime.cells)}",
                *counts,
            ]
        )
    yield "## Faults by runtime"
    yield _format_markdown_table(rows)


def _format_markdown_table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _status_tables_section(run: Run) -> Iterator[str]:
    by_model = defaultdict(list)
    for result in run.results:
        by_model[result.model].append(result)
    twins = [m for m in by_model if m.startswith("tiny:")] if len(by_model) > MAX_PER_MODEL_TABLES else []
    yield "## Matrix"
    for model, results in by_model.items():
        if model not in twins:
            yield _status_table(inline_code_span(model, in_table=True), results, "property")
    if twins:
        yield _status_table(
            "worst of each model", [result for model in twins for result in by_model[model]], "model"
        )


def _status_table(title: str, results: list[Result], row_field: str) -> str:
    cells: dict[str, dict[str, list[Status]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cells[getattr(result, row_field)][runtime_label(result)].append(result.status)
    columns = list(dict.fromkeys(map(runtime_label, results)))
    rows = [
        [title, *[inline_code_span(column, in_table=True) for column in columns]],
        ["---"] * (len(columns) + 1),
    ]
    for name, row in cells.items():
        rows.append(
            [
                inline_code_span(name, in_table=True),
                *[_format_worst_status(row[column]) for column in columns],
            ]
        )
    return _format_markdown_table(rows)


def _format_worst_status(statuses: list[Status]) -> str:
    if not statuses:
        return ""
    status = worst(statuses)
    if status in (Status.FAIL, Status.ERROR, Status.FIXED):
        return f"**{status.upper()}**"
    return "-" if status is Status.UNSUPPORTED else status


def _faults_section(faults: list[FindingGroup], status: Status) -> Iterator[str]:
    titles = {Status.FAIL: "## New failures", Status.WARN: "## Warnings", Status.KNOWN: "## Known failures"}
    if matching := [fault for fault in faults if fault.finding.status is status]:
        yield titles[status]
        yield from map(_format_fault, matching)


def format_cell_label(result: Result) -> str:
    return (
        f"{inline_code_span(result.property)} on {inline_code_span(runtime_label(result))}, "
        f"{inline_code_span(result.model)}"
    )


def _format_fault(cause: FindingGroup) -> str:
    result, finding, known = cause.result, cause.finding, cause.finding.known or {}
    note = " ".join(filter(None, [finding.description, *finding.narrowed, finding.effect]))
    lines = [
        f"- **{cause.severity.upper()}** {format_cell_label(result)}: "
        f"{inline_code_span(truncate_with_ellipsis(note, 1000))}"
    ]
    cells = (occurrence.result for occurrence in cause.occurrences)
    others = list(dict.fromkeys(format_cell_label(cell) for cell in cells if cell is not result))
    lines += [f"  - also: {other}" for other in others[:MAX_OTHER_CELLS_LISTED_PER_FAULT]]
    if len(others) > MAX_OTHER_CELLS_LISTED_PER_FAULT:
        lines.append(f"  - and in {len(others) - MAX_OTHER_CELLS_LISTED_PER_FAULT} more cells")
    if known:
        lines.append(f"  - example: {inline_code_span(truncate_with_ellipsis(finding.summary, 1000))}")
    lines += [
        f"  - {name}: {inline_code_span(value)}" for name, value in input_and_output_lines(finding).items()
    ]
    if stance := stance_of(finding):
        lines.append(f"  - stance: {inline_code_span(stance)}")
    if link := url_if_safe_to_link(known.get("upstream")):
        lines.append(f"  - upstream: <{link}>")
    lines += [f"  - repro: {inline_code_span(text)}" for text in (finding.repro, finding.repro_note) if text]
    return "\n".join(lines)


def _fixed_and_unjudged_sections(run: Run) -> Iterator[str]:
    stale = [
        f"- {inline_code_span(entry)}: {format_cell_label(result)}"
        for result in run.results
        for entry in result.stale
    ]
    if stale:
        yield from ["## Ledger entries that no longer fail", "\n".join(stale)]
    yield from _unjudged_cells_section(run, "## Not judged", ("error", "missing"))


def _unjudged_cells_section(run: Run, title: str, labels: tuple[str, ...]) -> list[str]:
    lines = [
        f"- {each.label}: {inline_code_span(each.where)}, {inline_code_span(each.models)}: "
        f"{inline_code_span(truncate_with_ellipsis(each.reason, 1000))}"
        for each in coverage.group_unjudged_cells_by_reason(run.results)
        if each.label in labels
    ]
    return [title, *lines] if lines else []
