"""Words a cell's faults as findings."""

import re
from dataclasses import dataclass

from llm_conformance.adapters.registry import FILES
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.baseline import Accepted
from llm_conformance.harness.claim import Claim, Failure, pieces_of, plain_summary
from llm_conformance.harness.ledger.suggestion import suggested_entry
from llm_conformance.harness.rules import LOADING, effect_of
from llm_conformance.harness.run.marks import marks_of
from llm_conformance.harness.run.narrowing import count_other_calls, narrowed
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.triage import Fault
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.results import Finding, Status

MOST_MARKS = 40
MEASURE = "Here e is the largest difference in a logit, in standard deviations of the right logits."
UNLOADED = "Nothing can be run with this model until it loads."


@dataclass(frozen=True)
class Findings:
    """Of one cell."""

    check: CellCheck
    model: Model
    runtime: Runtime
    property: str
    accepted: Accepted

    def all(self) -> list[tuple[Finding, Failure]]:
        faults = [*self.check.triage.new, *self.check.triage.known.values()]
        return [(self._finding(fault), fault.example) for fault in faults]

    def _finding(self, fault: Fault) -> Finding:
        files = self.runtime.adapter.name == FILES
        if not (fault.entry or files):
            count_other_calls(fault, self.check)
        news = [each for each in fault.examples or [fault.example] if not self._is_accepted(fault, each)]
        fault.example = failure = next(iter(news), fault.example)
        claim, entry, (expected, actual) = failure.claim, fault.entry, failure.shown
        summary = claim.explain(failure) if claim.explain else plain_summary(failure)
        examples = [failure, *(each for each in fault.examples if each is not failure)]
        finding = Finding(
            summary=summary + f" {MEASURE}" * bool(re.search(r"\be = \d", summary)),
            input=failure.input,
            expected=expected,
            actual=actual,
            status=Status.KNOWN if entry or (not news and failure.status is Status.FAIL) else failure.status,
            kind=failure.kind,
            claim=claim.label,
            ways=list(dict.fromkeys([claim.pipeline.name, *fault.counts])),
            count=max(fault.counts.values()),
            known={key: getattr(entry, key) for key in ("id", "reason", "upstream", "stance", "basis")}
            if entry
            else None,
            pieces=pieces_of(failure, [failure.input, expected, actual]),
            call="" if files else claim.pipeline.call,
            effect="" if files else UNLOADED if claim.label == LOADING else effect_of(self.property),
            marks=list(dict.fromkeys(mark for each in examples for mark in marks_of(each)))[:MOST_MARKS],
            in_baseline=not news,
            fix=claim.fix(failure) if claim.fix else None,
        )
        if finding.status is Status.FAIL:
            finding.narrowed = [] if files else narrowed(failure, fault, self.check, self.model)
            finding.entry = suggested_entry(
                finding, examples + fault.met, self.property, self.runtime, self.model
            )
        return finding

    def _is_accepted(self, fault: Fault, failure: Failure) -> bool:
        manner = failure.status, failure.claim.label, failure.kind
        return bool(self.accepted) and self.accepted.has(*manner, list(fault.counts), marks_of(failure))


def load_failure(failed: LoadFailed) -> Failure:
    """A load that failed, as the failure of a claim whose pipeline has no steps."""
    assert isinstance(failed.handle, Loaded)
    claim = Claim(LOADING, Pipeline(failed.handle), lambda name: name, explain=lambda _: f"{failed}")
    kind = failed.handle.kind.name
    return Failure(claim, kind, kind, failed.raised)
