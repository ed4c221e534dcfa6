"""Words a cell's faults as findings."""

from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.claim import Claim, Failure, plain_summary
from llm_conformance.harness.rules import LOADING
from llm_conformance.harness.search.check import Check
from llm_conformance.harness.search.sources import Given, Source
from llm_conformance.harness.search.triage import Fault
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.results import Finding, Status


def findings_of(check: Check, model: Model) -> list[tuple[Finding, Failure]]:
    faults = [*check.triage.new, *check.triage.known.values()]
    return [(_finding(fault, model), fault.example) for fault in faults]


def _finding(fault: Fault, model: Model) -> Finding:
    failure, entry = fault.example, fault.entry
    claim = failure.claim
    expected, actual = failure.shown
    return Finding(
        summary=claim.explain(failure) if claim.explain else plain_summary(failure),
        input=failure.input,
        expected=expected,
        actual=actual,
        status=Status.KNOWN if entry else failure.status,
        kind=failure.kind,
        claim=claim.label,
        ways=list(dict.fromkeys([claim.pipeline.name, *fault.counts])),
        count=max(fault.counts.values()),
        known={key: getattr(entry, key) for key in ("id", "reason", "upstream", "stance", "basis")}
        if entry
        else None,
        pieces=_pieces(model, [failure.input, expected, actual])
        if claim.pipeline.loaded.kind.has_vocabulary
        else {},
    )


def _pieces(model: Model, values: list[Any]) -> dict[str, str]:
    ids = [id for value in values if isinstance(value, list) for id in value if type(id) is int]
    try:
        return {str(id): vocabulary_of(model).show(id) for id in ids}
    except (Unsupported, ModelError):
        return {}


def load_failure(failed: LoadFailed) -> tuple[list[Failure], Source]:
    """A load that failed, as the failure of a claim whose pipeline has no steps."""
    assert isinstance(failed.handle, Loaded)
    claim = Claim(LOADING, Pipeline(failed.handle), lambda name: name, explain=lambda _: f"{failed}")
    kind = failed.handle.kind.name
    return [Failure(claim, kind, kind, failed.raised)], Given([])
