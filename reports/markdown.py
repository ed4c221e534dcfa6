"""A run as Markdown, for a CI job's summary."""

import re
from collections import defaultdict
from collections.abc import Iterator

from llm_conformance.reports import coverage
from llm_conformance.reports.causes import Cause, causes
from llm_conformance.reports.results import (
    Result,
    Run,
    Status,
    runtime_label,
    stance_of,
    totals,
    worst,
)
from llm_conformance.reports.text import printable, quoted, shortened, web_link

TITLE = "# llm-conformance"
MOST_MATRICES = 6  # more models than this become the rows of one table
MOST_OTHERS = 10
MOST_BYTES = 900_000  # GitHub drops a job summary of more than 1 MiB


def code(text: str, in_table: bool = False) -> str:
    """Inside a code span nothing is markup, a link or a mention."""
    text = printable(text).replace("\n", "\\n")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1 or not text)
    # A table is split into cells before code spans are read, at any bar that has no backslash.
    text = text.replace("\\", "\\\\").replace("|", "\\|") if in_table and "|" in text else text
    return f"{fence}{padding}{text}{padding}{fence}"


def markdown(run: Run) -> str:
    cases = sum(result.cases for result in run.results)
    blocks = [TITLE, f"{totals(run.results)}; {cases:,} cases."]
    blocks += ["**Partial: the run was cut short.**"] * run.partial
    if nothing := coverage.judged_nothing(run.results):
        blocks.append(f"**{nothing}**")
    blocks += [f"**No tokenizer property was judged for** {code(model)}" for model in run.unread]
    blocks += [code(coverage.judged(run.results))]
    # Those that need someone to act come first, so that they survive the cut below.
    blocks += [*_findings(run, Status.FAIL), *_remarks(run), *_matrices(run)]
    blocks += [*_findings(run, Status.WARN), *_findings(run, Status.KNOWN)]
    blocks += _omissions(run, "## Unsupported, or judged in part", ("unsupported", "in part"))
    size = 0
    for index, block in enumerate(blocks):
        if (size := size + len(block.encode()) + 2) > MOST_BYTES:
            blocks[index:] = ["The rest is too long for a summary: see report.html."]
            break
    return "\n\n".join(blocks) + "\n"


def _matrices(run: Run) -> Iterator[str]:
    by_model = defaultdict(list)
    for result in run.results:
        by_model[result.model].append(result)
    twins = [m for m in by_model if m.startswith("tiny:")] if len(by_model) > MOST_MATRICES else []
    yield "## Matrix"
    for model, results in by_model.items():
        if model not in twins:
            yield _table(code(model, in_table=True), results, "property")
    if twins:
        yield _table(
            "worst of each model", [result for model in twins for result in by_model[model]], "model"
        )


def _table(title: str, results: list[Result], row_field: str) -> str:
    cells: dict[str, dict[str, list[Status]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        cells[getattr(result, row_field)][runtime_label(result)].append(result.status)
    columns = list(dict.fromkeys(map(runtime_label, results)))
    rows = [[title, *[code(column, in_table=True) for column in columns]], ["---"] * (len(columns) + 1)]
    for name, row in cells.items():
        rows.append([code(name, in_table=True), *[_status(row[column]) for column in columns]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _status(statuses: list[Status]) -> str:
    if not statuses:
        return ""
    status = worst(statuses)
    if status in (Status.FAIL, Status.ERROR, Status.FIXED):
        return f"**{status.upper()}**"
    return "-" if status is Status.UNSUPPORTED else status


def _findings(run: Run, status: Status) -> Iterator[str]:
    found = [each for each in causes(run.results) if each.finding.status is status]
    if found:
        yield {Status.FAIL: "## New failures", Status.WARN: "## Warnings", Status.KNOWN: "## Known failures"}[
            status
        ]
    yield from map(_cause, found)


def where(result: Result) -> str:
    return f"{code(result.property)} on {code(runtime_label(result))}, {code(result.model)}"


def _cause(cause: Cause) -> str:
    result, finding, known = cause.result, cause.finding, cause.finding.known or {}
    note = " ".join(filter(None, [finding.words, *finding.narrowed, finding.effect]))
    lines = [f"- {where(result)}: {code(shortened(note, 1000))}"]
    others = dict.fromkeys(where(each.result) for each in cause.sightings if each.result is not result)
    lines += [f"  - also: {each}" for each in list(others)[:MOST_OTHERS]]
    lines += [f"  - and in {len(others) - MOST_OTHERS} more cells"] * (len(others) > MOST_OTHERS)
    values = {"input": finding.input, "expected": finding.expected, "actual": finding.actual}
    lines += [f"  - {name}: {code(quoted(value))}" for name, value in values.items()]
    if stance := stance_of(finding):
        lines.append(f"  - stance: {code(stance)}")
    if link := web_link(known.get("upstream")):
        lines.append(f"  - upstream: <{link}>")
    lines += [f"  - repro: {code(text)}" for text in (finding.repro, finding.repro_note) if text]
    return "\n".join(lines)


def _remarks(run: Run) -> Iterator[str]:
    stale = [f"- {code(entry)}: {where(result)}" for result in run.results for entry in result.stale]
    if stale:
        yield from ["## Ledger entries that no longer fail", "\n".join(stale)]
    yield from _omissions(run, "## Not judged", ("error", "missing"))


def _omissions(run: Run, title: str, labels: tuple[str, ...]) -> list[str]:
    lines = [
        f"- {each.label}: {code(each.where)}, {code(each.models)}: {code(shortened(each.reason, 1000))}"
        for each in coverage.omissions(run.results)
        if each.label in labels
    ]
    return [title, *lines] if lines else []
