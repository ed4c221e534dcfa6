"""What the page shows of each fault, and of each cell that ended in an error."""

import json
import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from llm_conformance.reports.causes import FindingGroup, url_safe
from llm_conformance.reports.evidence import input_and_output_lines
from llm_conformance.reports.merge import BUILT_MODEL_SUBFOLDER, find_repro_folder
from llm_conformance.reports.page.next_steps import check_command, list_names
from llm_conformance.reports.page.plot import Plot, plot_of
from llm_conformance.reports.page.tokens import Token, token_diff
from llm_conformance.reports.results import (
    Finding,
    Result,
    Run,
    Severity,
    Status,
    runtime_label,
    stance_of,
)
from llm_conformance.reports.text import escape_unprintable, truncate_with_ellipsis, url_if_safe_to_link

MAX_SCRIPT_LENGTH = 100_000
MAX_VALUE_LENGTH = 3000
MAX_HEADLINE_LENGTH = 300
# The files of a bundle that repro.py does not read.
NOT_SCRIPT_INPUTS = (
    "repro.py",
    "evidence.txt",
    "case.json",
    "request.sh",
    "serve.sh",
    "__pycache__",
    BUILT_MODEL_SUBFOLDER,
)


@dataclass(frozen=True)
class Repro:
    """A finding's bundle. The script is embedded because the page is often sent on without its folders."""

    url: str
    command: str
    script: str | None  # None if it is too long to embed
    input_files: list[str]


@dataclass(frozen=True)
class OccurrenceLine:
    """One line of a card's list of the cells in which the fault was found."""

    cell: Result
    finding: Finding  # the failing input and output that this cell recorded for the fault
    repro_url: str | None


@dataclass(frozen=True)
class FaultCard:
    anchor: str
    identity_keys: list[str]
    status: Status
    severity: Severity
    headline: str
    where: str  # its properties and models
    description: list[str]  # paragraphs: what is left to say after the headline
    example: str  # for a known fault, what it did in this run; the headline then comes from the ledger
    error: str  # the runtime's error message, unless the summary quotes it
    diff: dict[str, list[Token]]
    plot: Plot | None
    raw_values: dict[str, str]
    stance: str
    upstream: str | None
    repro: Repro | None
    facts: str
    ledger_entries: list[str]  # suggested TOML, to accept a new fault
    occurrences: list[OccurrenceLine]  # the first is the one that the card shows in full

    @property
    def cell(self) -> Result:
        return self.occurrences[0].cell

    @property
    def finding(self) -> Finding:
        return self.occurrences[0].finding


@dataclass(frozen=True)
class NoticeCard:
    """A cell that ended in an error, or a known fault that no longer occurs."""

    anchor: str
    status: Status
    cell: Result
    command: str


Card = FaultCard | NoticeCard


def fault_cards(faults: list[FindingGroup], run: Run, out: Path) -> list[FaultCard]:
    """One card for each fault, in the same order."""
    uses = Counter((fault.result.runtime, key) for fault in faults for key in fault.identity_keys)
    cards = []
    for fault in faults:
        anchor = fault.anchor
        # A run can show one fault twice: in two versions of a runtime, or as both a warning and a failure.
        if any(uses[fault.result.runtime, key] > 1 for key in fault.identity_keys):
            anchor += f"@{_version_and_status(fault.result, fault.finding.status)}"
        cards.append(_fault_card(fault, anchor, run, out))
    return cards


def notice_cards(results: list[Result]) -> list[NoticeCard]:
    errors = [(cell, Status.ERROR) for cell in results if cell.status is Status.ERROR]
    fixed = [(cell, Status.FIXED) for cell in results if cell.stale]
    cards = []
    for cell, status in errors + fixed:
        names = ".".join(map(url_safe, [cell.runtime, cell.property, cell.model]))
        command = check_command(cell.model, cell.runtime, cell.property)
        cards.append(NoticeCard(f"{names}@{_version_and_status(cell, status)}", status, cell, command))
    return cards


def _version_and_status(cell: Result, status: Status) -> str:
    return url_safe(f"{cell.runtime_version}-{status}")


def _fault_card(fault: FindingGroup, anchor: str, run: Run, out: Path) -> FaultCard:
    finding = fault.finding
    headline = truncate_with_ellipsis(finding.headline, MAX_HEADLINE_LENGTH)
    explanation = finding.description.removeprefix(headline).strip()
    paragraphs = [explanation, " ".join(finding.narrowed), finding.effect]
    entries = [occurrence.finding.entry for occurrence in fault.occurrences if occurrence.finding.entry]
    return FaultCard(
        anchor=anchor,
        identity_keys=fault.identity_keys,
        status=finding.status,
        severity=fault.severity,
        headline=headline,
        where=f"{list_names(fault.properties, 3)} · {list_names(fault.models, 3)}",
        description=[
            truncate_with_ellipsis(paragraph, MAX_VALUE_LENGTH) for paragraph in paragraphs if paragraph
        ],
        example=truncate_with_ellipsis(finding.summary, MAX_VALUE_LENGTH) if finding.known else "",
        error=input_and_output_lines(finding).get("error", ""),
        diff=token_diff(finding),
        plot=plot_of(finding),
        raw_values=_raw_values(finding),
        stance=stance_of(finding),
        upstream=_upstream_link(finding),
        repro=_read_repro(finding, out),
        facts=_facts_for_bug_report(fault.result, finding, run),
        ledger_entries=list(dict.fromkeys(entries)),
        occurrences=[
            OccurrenceLine(occurrence.result, occurrence.finding, _repro_url(occurrence.finding, out))
            for occurrence in fault.occurrences
        ],
    )


def _raw_values(finding: Finding) -> dict[str, str]:
    """As JSON. Equal expected and actual values are left out, since only the summary says what is wrong."""
    values = {"input": finding.input, "expected": finding.expected, "actual": finding.actual}
    as_json = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    if as_json["expected"] == as_json["actual"] or str(finding.expected) == str(finding.actual):
        del as_json["expected"], as_json["actual"]
    return {name: truncate_with_ellipsis(text, MAX_VALUE_LENGTH) for name, text in as_json.items()}


def _upstream_link(finding: Finding) -> str | None:
    return url_if_safe_to_link((finding.known or {}).get("upstream"))


def _facts_for_bug_report(cell: Result, finding: Finding, run: Run) -> str:
    """Markdown to paste into an issue. A code fence keeps a model's text from acting as markup there."""
    known = finding.known or {}
    settings = [str(run.settings.get(name, "")) for name in ("platform", "python", "device", "dtype")]
    platform, python, device, dtype = settings
    facts = [
        ("what is wrong", finding.summary),
        ("cause", known.get("reason") or " ".join(finding.narrowed)),
        ("severity", finding.severity),
        ("runtime", runtime_label(cell)),
        ("model", f"{cell.model} at {cell.model_revision}" if cell.model_revision else cell.model),
        *[("test setup", note) for note in cell.notes],
        ("call", finding.call),
        *_raw_values(finding).items(),
        ("platform", ", ".join(filter(None, [platform, device, dtype]))),
        ("python", python),
        ("known fault", known.get("id")),
        ("found by", f"llm-conformance {run.settings.get('llm_conformance', '')}, {cell.property}"),
    ]
    # Line breaks are escaped so that a value cannot pose as another fact.
    lines = [escape_unprintable(f"{name}: {value}").replace("\n", "\\n") for name, value in facts if value]
    body = "\n".join(truncate_with_ellipsis(line, 2 * MAX_VALUE_LENGTH) for line in lines)
    longest_backtick_run = max(map(len, re.findall("`+", body)), default=0)
    fence = "`" * max(3, longest_backtick_run + 1)
    text = f"{fence}text\n{body}\n{fence}\n"
    if upstream := _upstream_link(finding):
        text += f"Upstream: <{upstream}>\n"
    return text


def _repro_url(finding: Finding, out: Path) -> str | None:
    return f"./{quote(str(finding.repro))}" if find_repro_folder(out, finding.repro) else None


def _read_repro(finding: Finding, out: Path) -> Repro | None:
    folder, url = find_repro_folder(out, finding.repro), _repro_url(finding, out)
    if folder is None or url is None:
        return None
    script = (folder / "repro.py").read_text(encoding="utf-8", errors="replace")
    inputs = sorted(path for path in folder.iterdir() if path.name not in NOT_SCRIPT_INPUTS)
    return Repro(
        url=url,
        command=shlex.join(["python", f"{finding.repro}/repro.py", *finding.repro_arguments]),
        script=script if len(script) <= MAX_SCRIPT_LENGTH else None,
        input_files=[f"{path.name}/" if path.is_dir() else path.name for path in inputs],
    )
