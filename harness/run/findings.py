"""Words a cell's faults as findings."""

import re
from dataclasses import dataclass, replace
from typing import Any

from llm_conformance.adapters.registry import FILES
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Claim, Failure, plain_summary
from llm_conformance.harness.ledger.suggestion import suggested_entry
from llm_conformance.harness.outcomes import HELD
from llm_conformance.harness.rules import LOADING, effect_of
from llm_conformance.harness.run.narrowing import count_other_calls, narrowed
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.evidence import case_id, finding_of
from llm_conformance.harness.search.triage import Fault
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.faults import is_new
from llm_conformance.reports.results import Finding, Result, Status
from llm_conformance.reports.text import shortened

MOST_MARKS, MOST_FOR_AN_ENTRY = 40, 200
LONGEST_SUMMARY, LONGEST_OUTPUT = 2000, 4000  # the latter beyond the length of what was expected
MEASURE = "Here e is the largest difference in a logit, in standard deviations of the right logits."
UNLOADED = "Nothing can be run with this model until it loads."


@dataclass(frozen=True)
class Findings:
    """Of one cell."""

    check: CellCheck
    model: Model
    runtime: Runtime
    cell: Result
    baseline: list[Result]  # its cells of this model and runtime

    def all(self) -> list[tuple[Finding, Failure]]:
        faults = [*self.check.triage.new, *self.check.triage.known.values()]
        return [(self._finding(fault), fault.example) for fault in faults]

    def held_inputs(self) -> list[str]:
        """They let a later run tell that a fault has spread, so a cell without a new one needs none."""
        sample = self.check.sample if self.check.triage.new else []
        held = {case_id(claim, trial.input) for claim, trial in sample if trial.outcome == HELD}
        failed = {case_id(claim, trial.input) for claim, trial in sample if trial.outcome != HELD}
        return sorted(held - failed)  # a server may answer one request in two ways

    def _finding(self, fault: Fault) -> Finding:
        files, failure = self.runtime.name == FILES, fault.example
        if not (fault.entry or files):
            count_other_calls(fault, self.check)
        claim, finding = failure.claim, finding_of(failure, self.cell)
        finding.summary = claim.explain(failure) if claim.explain else plain_summary(failure)
        finding.summary = shortened(finding.summary, LONGEST_SUMMARY)
        finding.actual = _abridged(finding.actual, LONGEST_OUTPUT + len(str(finding.expected)))
        if re.search(r"\be = \d", finding.summary):
            finding.summary += f" {MEASURE}"
        finding.ways = list(dict.fromkeys([*finding.ways, *fault.counts]))
        finding.count = max(fault.counts.values())
        finding.fix = claim.fix(failure) if claim.fix else None
        if not files:
            finding.call = claim.pipeline.call
            finding.effect = UNLOADED if claim.label == LOADING else effect_of(self.cell.property)
        if fault.entry:
            keys = ("id", "reason", "upstream", "stance", "basis")
            finding.status, finding.known = Status.KNOWN, {key: getattr(fault.entry, key) for key in keys}
        else:
            self._describe_unlisted(finding, fault)
        return finding

    def _describe_unlisted(self, finding: Finding, fault: Fault) -> None:
        marks = (mark for each in fault.examples for mark in finding_of(each, self.cell).marks)
        finding.marks = list(dict.fromkeys(marks))[:MOST_MARKS]
        sampled = {id(trial.outcome) for _, trial in self.check.sample}
        finding.failing = {case_id(f.claim, f.input): f.size for f in fault.failures if id(f) in sampled}
        finding.in_baseline = not is_new(self.cell, finding, self.baseline)
        if finding.status is not Status.FAIL:
            return
        if finding.in_baseline:
            finding.status = Status.KNOWN
            return
        if self.runtime.name != FILES:
            finding.narrowed = narrowed(fault.example, fault, self.check, self.model)
        if not is_new(self.cell, replace(finding, failing={}), self.baseline):
            finding.narrowed.append(
                "The baseline has this fault too, but on fewer inputs or with a smaller error."
            )
        failures = list(fault.examples)
        if fault.example.claim.pipeline.loaded.kind.has_vocabulary:
            failures += fault.failures[:MOST_FOR_AN_ENTRY]
        finding.entry = suggested_entry(finding, failures, self.cell.property, self.runtime, self.model)


def _abridged(value: Any, longest: int) -> Any:
    """A broken runtime can return megabytes, which no report should hold."""
    if isinstance(value, dict):
        return {key: _abridged(each, longest) for key, each in value.items()}
    if isinstance(value, list):
        return [_abridged(each, longest) for each in value[:longest]]
    return shortened(value, longest) if isinstance(value, str) else value


def load_failure(failed: LoadFailed) -> Failure:
    """A load that failed, as the failure of a claim whose pipeline has no steps."""
    assert isinstance(failed.handle, Loaded)
    claim = Claim(LOADING, Pipeline(failed.handle), lambda name: name, explain=lambda _: f"{failed}")
    kind = failed.handle.kind.name
    return Failure(claim, kind, kind, failed.raised)
