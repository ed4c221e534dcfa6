"""Compares the runtimes of a run by the severity of their faults."""

from dataclasses import dataclass

from llm_conformance.reports.causes import FindingGroup
from llm_conformance.reports.results import Result, Severity, runtime_label


@dataclass(frozen=True)
class RuntimeSummary:
    label: str  # the runtime's name and version
    cells: list[Result]
    faults: list[FindingGroup]  # new, known and warnings alike, the most severe first

    @property
    def judged(self) -> int:
        return sum(cell.status.judged for cell in self.cells)

    def count(self, severity: Severity) -> int:
        return sum(fault.severity is severity for fault in self.faults)


def summarize_faults_by_runtime(results: list[Result], faults: list[FindingGroup]) -> list[RuntimeSummary]:
    """The runtime with the most severe faults comes first. `faults` is `causes(results)`."""
    faults = sorted(faults, key=lambda fault: fault.severity.rank)
    summaries = [
        RuntimeSummary(
            label,
            [cell for cell in results if runtime_label(cell) == label],
            [fault for fault in faults if runtime_label(fault.result) == label],
        )
        for label in dict.fromkeys(map(runtime_label, results))
    ]
    return sorted(summaries, key=lambda each: [-each.count(severity) for severity in Severity])
