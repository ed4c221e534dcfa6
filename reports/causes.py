"""Groups the findings that one fault gives across properties, operations and models."""

import hashlib
import json
import re
from collections.abc import Hashable
from dataclasses import dataclass

from llm_conformance.reports.faults import Symptom, symptom_of
from llm_conformance.reports.results import FILES, Finding, Result, Severity, Status

MAX_FAULT_IDS_IN_URL_FRAGMENT = 4


@dataclass(frozen=True, eq=False)
class FindingInCell:
    """One finding, with the cell in which it was found."""

    result: Result
    finding: Finding
    symptom: Symptom

    def is_same_fault(self, other: "FindingInCell") -> bool:
        return self._grouping_scope == other._grouping_scope and self.symptom.is_same_fault(other.symptom)

    @property
    def _grouping_scope(self) -> Hashable:
        """Findings in different scopes are never grouped. Each model's files are a scope of their own."""
        model = self.result.model if self.result.runtime == FILES and not self.finding.known else None
        return self.result.runtime, self.result.runtime_version, self.finding.status, model

    @property
    def identity_keys(self) -> set[str]:
        """Two findings of one runtime that share a key are the same fault, under any seed and version.

        A fault with a ledger entry has only that key. Its symptom would also match the different, unlisted
        faults of the same claim.
        """
        symptom, result = self.symptom, self.result
        if symptom.ledger_entry_id:
            return {url_safe(symptom.ledger_entry_id)}
        traits = symptom.symptom_tags or symptom.pipeline_names
        return {
            _short_hash([result.model, result.property, symptom.claim_and_failure_kind, trait])
            for trait in traits
        }


@dataclass(frozen=True)
class FindingGroup:
    """One fault, with all the findings that show it."""

    occurrences: list[FindingInCell]  # the most severe first, and among those the one with the shortest input

    @property
    def result(self) -> Result:
        return self.occurrences[0].result

    @property
    def finding(self) -> Finding:
        return self.occurrences[0].finding

    @property
    def severity(self) -> Severity:
        return self.finding.severity

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(occurrence.result.property for occurrence in self.occurrences))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(occurrence.result.model for occurrence in self.occurrences))

    @property
    def identity_keys(self) -> list[str]:
        return sorted({key for occurrence in self.occurrences for key in occurrence.identity_keys})

    @property
    def anchor(self) -> str:
        """The URL fragment of this fault: RUNTIME~KEY~KEY...

        It has several keys because another seed may find only some of the fault's symptoms.
        """
        return "~".join([url_safe(self.result.runtime), *self.identity_keys[:MAX_FAULT_IDS_IN_URL_FRAGMENT]])


def group_findings_by_fault(results: list[Result]) -> list[FindingGroup]:
    """New faults first, then warnings, then known faults. Each group is sorted by severity."""
    groups: list[list[FindingInCell]] = []
    for result in results:
        for finding in result.findings:
            _add_finding_to_matching_group(
                FindingInCell(result, finding, symptom_of(result, finding)), groups
            )
    faults = [FindingGroup(sorted(group, key=_best_example_sort_key)) for group in groups]
    statuses = [Status.FAIL, Status.WARN, Status.KNOWN]
    return sorted(faults, key=lambda fault: (statuses.index(fault.finding.status), fault.severity.rank))


def url_safe(name: str) -> str:
    """The name itself if it can stand in a URL fragment as it is, and otherwise its hash."""
    return name if re.fullmatch(r"[A-Za-z0-9._-]{1,200}", name) else _short_hash(name)


def _add_finding_to_matching_group(occurrence: FindingInCell, groups: list[list[FindingInCell]]) -> None:
    """A finding that matches several groups shows that they are one fault, so they are merged."""
    matching = [group for group in groups if any(map(occurrence.is_same_fault, group))]
    if not matching:
        groups.append([occurrence])
        return
    first, *others = matching
    for other in others:
        groups.remove(other)
        first.extend(other)
    first.append(occurrence)


def _best_example_sort_key(occurrence: FindingInCell) -> tuple[int, bool, int]:
    finding = occurrence.finding
    return finding.severity.rank, finding.reproduced is False, len(json.dumps(finding.input))


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
