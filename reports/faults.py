"""When two failures are the same fault, and when a fault is no worse than before.

Triage, baselines, `diff` and the grouping in reports all decide that here. docs/ci.md explains it to users.
"""

import json
import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from llm_conformance.reports.marks import is_single_value, marks_of
from llm_conformance.reports.results import FILES, Finding, Result, Status

# If a fault changes more kinds of character than this, another seed would show still others, so a baseline
# matches it by its claim and kind alone.
MAX_DISTINGUISHING_MARKS = 8
# The factor by which an error may grow before the fault counts as worse: on the same input, and overall.
MAX_GROWTH_ON_SAME_INPUT = 2
MAX_GROWTH_OVERALL = 4
CACHE_PROPERTIES = ("cache.prefix", "cache.history")  # both feed one cache class, through different calls


def size_of(actual: Any) -> float:
    """The error of wrong logits, or a measured ratio. NaN and missing rows are infinite, and the rest 0."""
    size = actual
    if isinstance(actual, dict):
        size = actual.get("error", actual.get("worst", actual.get("e", 0)))
        if size in (None, "NaN"):
            return math.inf
    return size if isinstance(size, float) else 0.0


@dataclass(frozen=True)
class Symptom:
    """What a fault does, in terms that do not depend on the seed."""

    entry: str | None  # the ledger entry that matched it
    check: tuple[str, str]  # the claim, and the kind of failure
    calls: frozenset[str]
    marks: frozenset[Hashable]  # see marks.py; empty for wrong logits and counts
    links: frozenset[Hashable]  # what else ties it to another failure: its input, its cache class, its fix

    def same_fault(self, other: "Symptom") -> bool:
        """Both must come from the same runtime."""
        if self.entry or other.entry:
            return self.entry == other.entry
        if self.links & other.links:
            return True
        if not (self.marks and other.marks):
            return self.check == other.check and bool(self.calls & other.calls)
        if self.check == other.check:
            return bool(self.marks & other.marks)
        return self.marks <= other.marks or other.marks <= self.marks


def symptom_of(result: Result, finding: Finding) -> Symptom:
    marks = set(finding.marks)
    if result.outcomes is None and not finding.is_exception:  # an earlier release wrote it
        marks.update(marks_of(result, finding))
    links: set[Hashable] = set()
    if result.runtime == FILES:  # each model has its own files, and many claims have the same input
        links.add((result.model, finding.summary or (finding.claim, json.dumps(finding.input))))
        if finding.fix:
            links.add((result.model, json.dumps(finding.fix["edits"])))
    else:
        links.add((result.property, finding.claim, finding.kind, json.dumps(finding.input)))
    if result.property in CACHE_PROPERTIES and finding.ways and not marks:
        links.add((result.model, finding.kind, re.sub(r"\w+(?=\(|$)", "", finding.ways[0])))
    return Symptom(
        entry=finding.known["id"] if finding.known else None,
        check=(finding.claim, finding.kind),
        calls=frozenset(finding.ways or [""]),
        marks=frozenset((finding.claim, mark) for mark in marks)
        if result.runtime == FILES
        else frozenset(marks),
        links=frozenset(links),
    )


def is_new(result: Result, finding: Finding, earlier: Iterable[Result]) -> bool:
    """Whether a finding shows anything that the earlier cells of its model and runtime did not."""
    # A warning that has become a failure is new.
    before = [
        (cell, each, symptom_of(cell, each))
        for cell in earlier
        for each in cell.findings
        if finding.status is Status.WARN or each.status is not Status.WARN
    ]
    symptom = symptom_of(result, finding)
    own = [(cell, each, old) for cell, each, old in before if cell.property == result.property]
    if any(finding.failing.keys() & set(cell.held_inputs) for cell, _, _ in own):
        return True
    if result.runtime != FILES and _has_grown(finding, [each for _, each, _ in own]):
        return True

    calls = {call for _, _, old in own for call in old.calls}
    if symptom.marks and symptom.marks <= {mark for _, _, old in before for mark in old.marks}:
        # The same harm. Each pipeline must go through an operation that did harm before.
        operations = {operation for call in calls for operation in call.split(" > ")}
        return not all(operations.intersection(call.split(" > ")) for call in symptom.calls)
    alike = [each for _, each, old in own if old.check == symptom.check]
    if symptom.marks:
        alike = [each for each in alike if _has_further_marks(result, each)]
    return not (alike and symptom.calls <= calls)


def _has_further_marks(result: Result, finding: Finding) -> bool:
    """Whether the stored marks may be incomplete. The first release stored none."""
    if finding.marks:
        return len(finding.marks) > MAX_DISTINGUISHING_MARKS
    return finding.is_exception or not (result.runtime == FILES or is_single_value(finding))


def _has_grown(finding: Finding, earlier: list[Finding]) -> bool:
    sizes = {input: float(size) for each in earlier for input, size in each.failing.items()}
    for input, size in finding.failing.items():
        if 0 < MAX_GROWTH_ON_SAME_INPUT * sizes.get(input, math.inf) < float(size):
            return True
    return 0 < MAX_GROWTH_OVERALL * _largest(earlier) < _largest([finding])


def _largest(findings: list[Finding]) -> float:
    sizes = [float(size) for each in findings for size in each.failing.values() or [size_of(each.actual)]]
    return max(sizes, default=0)
