"""What changed between two runs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from llm_conformance.reports.faults import is_new
from llm_conformance.reports.results import NO_FIX, Finding, Result, Run, Status

FAILING = (Status.FAIL, Status.KNOWN)


@dataclass(frozen=True)
class Change:
    old: Result | None
    new: Result | None
    detail: str = ""

    @property
    def cell(self) -> Result:
        cell = self.new or self.old
        assert cell
        return cell

    @property
    def move(self) -> str:
        def show(result: Result | None) -> str:
            if result is None:
                return "absent"
            return f"{result.status} in {result.runtime_version}" if moved else result.status

        versions = {result.runtime_version for result in (self.old, self.new) if result}
        moved = len(versions - {None}) > 1
        return f"{show(self.old)} -> {show(self.new)}"


@dataclass
class Changes:
    newly_failing: list[Change] = field(default_factory=list)
    fixed: list[Change] = field(default_factory=list)
    no_longer_judged: list[Change] = field(default_factory=list)

    def sections(self) -> dict[str, list[Change]]:
        return {
            "Newly failing": self.newly_failing,
            "Fixed": self.fixed,
            "No longer judged": self.no_longer_judged,
        }


def compare(old_run: Run, new_run: Run) -> Changes:
    changes = Changes()
    for old, new in _pairs(old_run, new_run):
        if old and old.status.judged and not (new and new.status.judged):
            changes.no_longer_judged.append(Change(old, new, new.reason if new else ""))
        if new and (appeared := _appeared(old, new)) is not None:
            changes.newly_failing.append(Change(old, new, appeared))
        if old and new and new.status.judged and (gone := _gone(old, new)) is not None:
            changes.fixed.append(Change(old, new, gone))
    return changes


def _pairs(old_run: Run, new_run: Run) -> Iterator[tuple[Result | None, Result | None]]:
    """Equal versions of a runtime pair first, and then those that are left: an upgrade is no new cell."""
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


def _appeared(old: Result | None, new: Result) -> str | None:
    """The summary of a fault that the cell did not have. One that only entered the ledger is not new."""
    failures = [finding for finding in new.findings if finding.status is Status.FAIL]
    if new.status is Status.FAIL and not (old and old.status is Status.FAIL):
        return _summary(failures)
    if new.status is Status.KNOWN and old and old.status.judged and old.status not in FAILING:
        return _summary(_faults(new))
    unmatched = [finding for finding in failures if is_new(new, finding, [old] if old else [])]
    return _summary(unmatched) if unmatched else None


def _gone(old: Result, new: Result) -> str | None:
    if old.status not in FAILING or any(note.startswith(NO_FIX) for note in new.notes):
        return None
    if new.status not in FAILING:
        return _summary(_faults(old))
    stale = [finding for finding in _faults(old) if finding.known and finding.known["id"] in new.stale]
    return _summary(stale) if stale else None


def _faults(result: Result) -> list[Finding]:
    return [finding for finding in result.findings if finding.status in FAILING]


def _summary(findings: list[Finding]) -> str:
    return findings[0].summary if findings else ""
