"""Groups the findings that one fault gives across properties, operations and models."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from llm_conformance.reports.faults import Symptom, symptom_of
from llm_conformance.reports.results import FILES, Finding, Result, Severity, Status


@dataclass(frozen=True, eq=False)
class Sighting:
    result: Result
    finding: Finding
    anchor: str  # the same in the next run's page
    symptom: Symptom

    def same_fault(self, other: "Sighting") -> bool:
        return self._place == other._place and self.symptom.same_fault(other.symptom)

    @property
    def _place(self) -> Hashable:
        model = self.result.model if self.result.runtime == FILES and not self.finding.known else None
        return self.result.runtime, self.result.runtime_version, self.finding.status, model


@dataclass(frozen=True)
class Cause:
    sightings: list[Sighting]  # the most severe first, and among those the one with the shortest input

    @property
    def result(self) -> Result:
        return self.sightings[0].result

    @property
    def finding(self) -> Finding:
        return self.sightings[0].finding

    @property
    def severity(self) -> Severity:
        return self.finding.severity

    @property
    def properties(self) -> list[str]:
        return list(dict.fromkeys(each.result.property for each in self.sightings))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(each.result.model for each in self.sightings))


def cell_anchor(result: Result) -> str:
    """It has no version, so that a link outlasts an upgrade."""
    return f"{re.sub(r'[^A-Za-z0-9.]', '-', f'{result.runtime}-{result.property}')}-{_digest(result.model)}"


def causes(results: list[Result]) -> list[Cause]:
    """New faults first, then warnings, then known faults. Each group is sorted by severity."""
    groups: list[list[Sighting]] = []
    for sighting in _sightings(results):
        first, *others = [group for group in groups if any(map(sighting.same_fault, group))] or [[]]
        if not first:
            groups.append(first)
        for other in others:
            groups.remove(other)
            first += other
        first.append(sighting)
    found = [Cause(sorted(members, key=_best_example_first)) for members in groups]
    statuses = [Status.FAIL, Status.WARN, Status.KNOWN]
    return sorted(found, key=lambda each: (statuses.index(each.finding.status), each.severity.rank))


def _best_example_first(sighting: Sighting) -> tuple[int, bool, int]:
    finding = sighting.finding
    return finding.severity.rank, finding.reproduced is False, len(json.dumps(finding.input))


def _sightings(results: list[Result]) -> Iterator[Sighting]:
    taken: Counter[str] = Counter()
    for result in results:
        for finding in result.findings:
            anchor = f"{cell_anchor(result)}~{_digest(finding.claim, finding.kind)}"
            taken[anchor] += 1
            if taken[anchor] > 1:
                anchor += f"-{taken[anchor]}"
            yield Sighting(result, finding, anchor, symptom_of(result, finding))


def _digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:6]
