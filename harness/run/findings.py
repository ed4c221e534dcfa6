"""Turns the faults of a cell into findings: their wording, severity and baseline data."""

from dataclasses import dataclass, replace
from typing import Any

from llm_conformance.adapters.registry import FILES_RUNTIME
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Claim, Failure, default_failure_summary
from llm_conformance.harness.ledger.suggestion import suggested_ledger_entry
from llm_conformance.harness.outcomes import CASE_PASSED
from llm_conformance.harness.rules import MODEL_LOADING_CLAIM_LABEL, why_failure_matters
from llm_conformance.harness.run.narrowing import count_other_failing_api_calls, notes_on_likely_cause
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.evidence import finding_from_failure, stable_case_id
from llm_conformance.harness.search.triage import Fault
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.faults import is_new_since_earlier_run
from llm_conformance.reports.results import Finding, Result, Severity, Status
from llm_conformance.reports.severity import Harm, classify_harm, severity_of
from llm_conformance.reports.text import truncate_with_ellipsis

MAX_STORED_SYMPTOM_TAGS = 40
MAX_FAILURES_EXAMINED_PER_FAULT = 200  # for a fault's severity, and for its suggested ledger entry
MAX_SUMMARY_LENGTH = 2000
MAX_OUTPUT_LENGTH_BEYOND_EXPECTED = 4000  # beyond the length of the expected output
LOGIT_ERROR_DEFINITION = (
    "Logit error is the largest difference in any logit, in standard deviations of the expected logits."
)
WHY_LOAD_FAILURE_MATTERS = "Until this loading error is fixed, this runtime cannot use these model files."
WHY_IT_MATTERS_BY_HARM = {
    Harm.CRASH: "The process dies, along with any other work that it was doing.",
    Harm.HANG: "The runtime stops responding, so callers wait until they time out.",
    Harm.ERROR: "The caller gets an error instead of a result.",
    Harm.COSMETIC: "Only whitespace at the start or end of the text differs.",
}


@dataclass(frozen=True)
class FindingBuilder:
    """Builds the findings of one cell."""

    check: CellCheck
    model: Model
    runtime: Runtime
    cell: Result
    baseline: list[Result]  # the baseline's cells of this model and runtime

    def all(self) -> list[tuple[Finding, Failure]]:
        faults = [*self.check.triage.new, *self.check.triage.known.values()]
        return [(self._build_finding(fault), fault.example) for fault in faults]

    def held_inputs(self) -> list[str]:
        """Ids of the sampled cases that held, by which a later run can tell that a new fault has spread."""
        sample = self.check.sample if self.check.triage.new else []
        held = {stable_case_id(claim, trial.input) for claim, trial in sample if trial.outcome == CASE_PASSED}
        failed = {
            stable_case_id(claim, trial.input) for claim, trial in sample if trial.outcome != CASE_PASSED
        }
        return sorted(held - failed)  # a server may answer the same request differently twice

    def _build_finding(self, fault: Fault) -> Finding:
        is_about_files, failure = self.runtime.name == FILES_RUNTIME, fault.example
        if not (fault.entry or is_about_files):
            count_other_failing_api_calls(fault, self.check)
        claim, finding = failure.claim, finding_from_failure(failure, self.cell)
        finding.severity = self._worst_severity(fault)
        finding.summary = claim.explain(failure) if claim.explain else default_failure_summary(failure)
        finding.summary = truncate_with_ellipsis(finding.summary, MAX_SUMMARY_LENGTH)
        if "logit error" in finding.summary.lower():
            finding.summary += f" {LOGIT_ERROR_DEFINITION}"
        finding.ways = list(dict.fromkeys([*finding.ways, *fault.failure_count_by_pipeline]))
        finding.count = max(fault.failure_count_by_pipeline.values())
        finding.fix = claim.fix(failure) if claim.fix else None
        if not is_about_files:
            finding.call = claim.pipeline.call
            finding.effect = self._why_it_matters(finding)
        finding.actual = _truncate_nested_value(
            finding.actual, MAX_OUTPUT_LENGTH_BEYOND_EXPECTED + len(str(finding.expected))
        )
        if fault.entry:
            keys = ("id", "reason", "upstream", "stance", "basis")
            finding.status, finding.known = Status.KNOWN, {key: getattr(fault.entry, key) for key in keys}
        else:
            self._add_details_for_fault_not_in_ledger(finding, fault)
        return finding

    def _worst_severity(self, fault: Fault) -> Severity:
        """The worst over its failing inputs: the smallest one may be unusual while others are ordinary."""
        if fault.entry and fault.entry.severity:
            return Severity(fault.entry.severity)
        step = 1 + len(fault.failures) // MAX_FAILURES_EXAMINED_PER_FAULT
        failures = [fault.example, *fault.examples, *fault.failures[::step]]
        severities = [
            severity_of(self.cell, finding_from_failure(failure, self.cell)) for failure in failures
        ]
        return min(severities, key=lambda severity: severity.rank)

    def _why_it_matters(self, finding: Finding) -> str:
        """Why this very finding matters."""
        if finding.claim == MODEL_LOADING_CLAIM_LABEL:
            return WHY_LOAD_FAILURE_MATTERS
        if finding.status is Status.WARN:  # the result is allowed, and its summary names the risk
            return ""
        by_harm = WHY_IT_MATTERS_BY_HARM.get(classify_harm(self.cell, finding))
        return by_harm or why_failure_matters(self.cell.property, finding.claim)

    def _add_details_for_fault_not_in_ledger(self, finding: Finding, fault: Fault) -> None:
        """Adds what a finding needs if no ledger entry matches it."""
        marks = (
            mark for example in fault.examples for mark in finding_from_failure(example, self.cell).marks
        )
        finding.marks = list(dict.fromkeys(marks))[:MAX_STORED_SYMPTOM_TAGS]
        sampled = {id(trial.outcome) for _, trial in self.check.sample}
        finding.failing = {
            stable_case_id(f.claim, f.input): f.size for f in fault.failures if id(f) in sampled
        }
        finding.in_baseline = not is_new_since_earlier_run(self.cell, finding, self.baseline)
        if finding.status is not Status.FAIL:
            return
        if finding.in_baseline:
            finding.status = Status.KNOWN
            return
        if self.runtime.name != FILES_RUNTIME:
            finding.narrowed = notes_on_likely_cause(fault, self.check, self.model)
        if not is_new_since_earlier_run(self.cell, replace(finding, failing={}), self.baseline):
            finding.narrowed.append(
                "The earlier run given with --baseline has this fault too, but on fewer inputs or with a "
                "smaller error."
            )
        failures = list(fault.examples)
        if fault.example.claim.pipeline.loaded.kind.has_vocabulary:
            failures += fault.failures[:MAX_FAILURES_EXAMINED_PER_FAULT]
        finding.entry = suggested_ledger_entry(
            finding, failures, self.cell.property, self.runtime, self.model
        )


def _truncate_nested_value(value: Any, max_length: int) -> Any:
    """A broken runtime can return megabytes, which no report should hold."""
    if isinstance(value, dict):
        return {key: _truncate_nested_value(item, max_length) for key, item in value.items()}
    if isinstance(value, list):
        return [_truncate_nested_value(item, max_length) for item in value[:max_length]]
    return truncate_with_ellipsis(value, max_length) if isinstance(value, str) else value


def failure_from_load_error(failed: LoadFailed) -> Failure:
    """Represents a failed load as the failure of a claim whose pipeline has no steps."""
    assert isinstance(failed.handle, Loaded)
    claim = Claim(
        MODEL_LOADING_CLAIM_LABEL, Pipeline(failed.handle), lambda name: name, explain=lambda _: f"{failed}"
    )
    kind = failed.handle.kind.name
    return Failure(claim, kind, kind, failed.raised)
