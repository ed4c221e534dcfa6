"""When two failures are the same fault, and when a fault is no worse than before.

Triage, baselines, `diff` and the grouping in reports all decide that here. docs/ci.md explains it to users.
"""

import json
import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from llm_conformance.reports.marks import is_about_single_number, symptom_tags_of_wrong_value
from llm_conformance.reports.results import FILES, Finding, Result, Status

# If a fault changes more kinds of character than this, another seed would show still others, so a baseline
# matches it by its claim and kind alone.
MAX_DISTINGUISHING_SYMPTOM_TAGS = 8
# The factor by which an error may grow before the fault counts as worse: on the same input, and overall.
MAX_ERROR_GROWTH_ON_SAME_INPUT = 2
MAX_ERROR_GROWTH_OVERALL = 4
KV_CACHE_PROPERTY_IDS = (
    "cache.prefix",
    "cache.history",
)  # both feed one cache class, through different calls


def error_magnitude(actual: Any) -> float:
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

    ledger_entry_id: str | None  # the ledger entry that matched it
    claim_and_failure_kind: tuple[str, str]  # the claim, and the kind of failure
    pipeline_names: frozenset[str]
    symptom_tags: frozenset[Hashable]  # see marks.py; empty for wrong logits and counts
    same_fault_evidence: frozenset[
        Hashable
    ]  # what else ties it to another failure: its input, its cache class, its fix

    def is_same_fault(self, other: "Symptom") -> bool:
        """Both must come from the same runtime."""
        if self.ledger_entry_id or other.ledger_entry_id:
            return self.ledger_entry_id == other.ledger_entry_id
        if self.same_fault_evidence & other.same_fault_evidence:
            return True
        if not (self.symptom_tags and other.symptom_tags):
            return self.claim_and_failure_kind == other.claim_and_failure_kind and bool(
                self.pipeline_names & other.pipeline_names
            )
        if self.claim_and_failure_kind == other.claim_and_failure_kind:
            return bool(self.symptom_tags & other.symptom_tags)
        return self.symptom_tags <= other.symptom_tags or other.symptom_tags <= self.symptom_tags


def symptom_of(result: Result, finding: Finding) -> Symptom:
    marks = set(finding.marks)
    if result.outcomes is None and not finding.is_exception:  # an earlier release wrote it
        marks.update(symptom_tags_of_wrong_value(result, finding))
    links: set[Hashable] = set()
    if result.runtime == FILES:  # each model has its own files, and many claims have the same input
        links.add((result.model, finding.summary or (finding.claim, json.dumps(finding.input))))
        if finding.fix:
            links.add((result.model, json.dumps(finding.fix["edits"])))
    else:
        links.add((result.property, finding.claim, finding.kind, json.dumps(finding.input)))
    if result.property in KV_CACHE_PROPERTY_IDS and finding.ways and not marks:
        links.add((result.model, finding.kind, re.sub(r"\w+(?=\(|$)", "", finding.ways[0])))
    return Symptom(
        ledger_entry_id=finding.known["id"] if finding.known else None,
        claim_and_failure_kind=(finding.claim, finding.kind),
        pipeline_names=frozenset(finding.ways or [""]),
        symptom_tags=frozenset((finding.claim, mark) for mark in marks)
        if result.runtime == FILES
        else frozenset(marks),
        same_fault_evidence=frozenset(links),
    )


def is_new_since_earlier_run(result: Result, finding: Finding, earlier: Iterable[Result]) -> bool:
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
    if result.runtime != FILES and _error_has_grown(finding, [each for _, each, _ in own]):
        return True

    calls = {call for _, _, old in own for call in old.pipeline_names}
    if symptom.symptom_tags and symptom.symptom_tags <= {
        mark for _, _, old in before for mark in old.symptom_tags
    }:
        # The same harm. Each pipeline must go through an operation that did harm before.
        operations = {operation for call in calls for operation in call.split(" > ")}
        return not all(operations.intersection(call.split(" > ")) for call in symptom.pipeline_names)
    alike = [each for _, each, old in own if old.claim_and_failure_kind == symptom.claim_and_failure_kind]
    if symptom.symptom_tags:
        alike = [each for each in alike if _symptom_tags_may_be_incomplete(result, each)]
    return not (alike and symptom.pipeline_names <= calls)


def _symptom_tags_may_be_incomplete(result: Result, finding: Finding) -> bool:
    """Whether the stored marks may be incomplete. The first release stored none."""
    if finding.marks:
        return len(finding.marks) > MAX_DISTINGUISHING_SYMPTOM_TAGS
    return finding.is_exception or not (result.runtime == FILES or is_about_single_number(finding))


def _error_has_grown(finding: Finding, earlier: list[Finding]) -> bool:
    sizes = {input: float(size) for each in earlier for input, size in each.failing.items()}
    for input, size in finding.failing.items():
        if 0 < MAX_ERROR_GROWTH_ON_SAME_INPUT * sizes.get(input, math.inf) < float(size):
            return True
    return 0 < MAX_ERROR_GROWTH_OVERALL * _largest_error(earlier) < _largest_error([finding])


def _largest_error(findings: list[Finding]) -> float:
    sizes = [
        float(size) for each in findings for size in each.failing.values() or [error_magnitude(each.actual)]
    ]
    return max(sizes, default=0)
