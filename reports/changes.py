"""What changed between two runs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from llm_conformance.reports.faults import is_new_since_earlier_run
from llm_conformance.reports.results import (
    FIX_WITHHELD_NOTE,
    Finding,
    Result,
    Run,
    Severity,
    Status,
    by_severity,
)

FAILING_STATUSES = (Status.FAIL, Status.KNOWN)


@dataclass(frozen=True)
class CellChange:
    old: Result | None
    new: Result | None
    detail: str = ""
    severity: Severity | None = None  # of the fault that appeared or was fixed

    @property
    def cell(self) -> Result:
        cell = self.new or self.old
        assert cell
        return cell

    @property
    def status_transition_text(self) -> str:
        """As in "pass -> fail". The versions are named if they differ."""

        def show(result: Result | None) -> str:
            if result is None:
                return "absent"
            return f"{result.status} in {result.runtime_version}" if was_upgraded else result.status

        versions = {result.runtime_version for result in (self.old, self.new) if result}
        was_upgraded = len(versions - {None}) > 1
        return f"{show(self.old)} -> {show(self.new)}"


@dataclass
class ChangesBetweenRuns:
    newly_failing: list[CellChange] = field(default_factory=list)
    fixed: list[CellChange] = field(default_factory=list)
    no_longer_judged: list[CellChange] = field(default_factory=list)

    def sections(self) -> dict[str, list[CellChange]]:
        return {
            "Newly failing": self.newly_failing,
            "Fixed": self.fixed,
            "No longer judged": self.no_longer_judged,
        }


def compare_runs(old_run: Run, new_run: Run) -> ChangesBetweenRuns:
    changes = ChangesBetweenRuns()
    for old, new in _pair_old_and_new_results(old_run, new_run):
        if old and old.status.judged and not (new and new.status.judged):
            changes.no_longer_judged.append(CellChange(old, new, new.reason if new else ""))
        if new and (appeared := _new_faults(old, new)) is not None:
            changes.newly_failing.append(_change_with_worst_finding(old, new, appeared))
        if old and new and new.status.judged and (fixed := _fixed_faults(old, new)) is not None:
            changes.fixed.append(_change_with_worst_finding(old, new, fixed))
    for section in (changes.newly_failing, changes.fixed):
        section.sort(key=lambda change: (change.severity or Severity.LOW).rank)
    return changes


def _change_with_worst_finding(old: Result | None, new: Result, findings: list[Finding]) -> CellChange:
    if not findings:
        return CellChange(old, new)
    worst = by_severity(findings)[0]
    return CellChange(old, new, worst.summary, worst.severity)


def _pair_old_and_new_results(old_run: Run, new_run: Run) -> Iterator[tuple[Result | None, Result | None]]:
    """Pairs equal versions of a runtime first and then the rest, so that an upgrade is not a new cell."""
    cells: dict[Hashable, tuple[list[Result], list[Result]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate([old_run, new_run]):
        for result in run.results:
            cells[result.model, result.runtime, result.property][side].append(result)
    for olds, news in cells.values():
        by_version = {result.runtime_version: result for result in olds}
        pairs = [(by_version.pop(new.runtime_version, None), new) for new in news]
        left = list(by_version.values())
        for old, new in pairs:
            yield old or (left.pop(0) if left else None), new
        yield from ((old, None) for old in left)


def _new_faults(old: Result | None, new: Result) -> list[Finding] | None:
    """None unless the cell is newly failing. A fault that was merely added to the ledger is not new."""
    failures = [finding for finding in new.findings if finding.status is Status.FAIL]
    if new.status is Status.FAIL and not (old and old.status is Status.FAIL):
        return failures
    if new.status is Status.KNOWN and old and old.status.judged and old.status not in FAILING_STATUSES:
        return _failing_findings(new)
    return [
        finding for finding in failures if is_new_since_earlier_run(new, finding, [old] if old else [])
    ] or None


def _fixed_faults(old: Result, new: Result) -> list[Finding] | None:
    """None unless something in the cell was fixed."""
    if old.status not in FAILING_STATUSES or any(note.startswith(FIX_WITHHELD_NOTE) for note in new.notes):
        return None
    if new.status not in FAILING_STATUSES:
        return _failing_findings(old)
    return [
        finding for finding in _failing_findings(old) if finding.known and finding.known["id"] in new.stale
    ] or None


def _failing_findings(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.status in FAILING_STATUSES]
