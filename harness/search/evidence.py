"""Converts a failure to the plain data that results.json stores and compares."""

import hashlib
import json
from typing import Any

from llm_conformance.harness.claim import Claim, Failure, pieces_of
from llm_conformance.reports.marks import marks_of, marks_of_exception
from llm_conformance.reports.results import Finding, Result


def finding_of(failure: Failure, cell: Result) -> Finding:
    """A Finding with the failure's data. Its summary is still empty."""
    expected, actual = failure.shown
    finding = Finding(
        summary="",
        input=failure.input,
        expected=expected,
        actual=actual,
        status=failure.status,
        kind=failure.kind,
        claim=failure.claim.label,
        ways=[failure.claim.pipeline.name],
        pieces=pieces_of(failure, [failure.input, expected, actual]),
    )
    raised = failure.raised
    finding.marks = (
        marks_of_exception(raised.type, raised.message, raised.place) if raised else marks_of(cell, finding)
    )
    return finding


def case_id(claim: Claim, input: Any) -> str:
    """An id that is the same in every run with this claim, pipeline and input."""
    case = json.dumps([claim.label, claim.stated.pipeline.name, input])
    return hashlib.sha256(case.encode()).hexdigest()[:12]
