"""Counts the outcomes of the cases of a claim or a cell."""

from collections import Counter
from dataclasses import dataclass, field

from llm_conformance.harness.claim import CaseOutcome, Failure
from llm_conformance.harness.outcomes import NotJudged


@dataclass
class OutcomeCounts:
    passed: int = 0
    failed: int = 0
    not_judged: Counter[NotJudged] = field(default_factory=Counter)

    @property
    def judged(self) -> int:
        return self.passed + self.failed

    def count(self, outcome: CaseOutcome, cases: int = 1) -> None:
        if isinstance(outcome, NotJudged):
            self.not_judged[outcome] += cases
        elif isinstance(outcome, Failure):
            self.failed += cases
        else:
            self.passed += cases

    def add(self, other: "OutcomeCounts") -> None:
        self.passed += other.passed
        self.failed += other.failed
        self.not_judged.update(other.not_judged)
