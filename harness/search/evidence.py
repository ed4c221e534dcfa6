"""Converts a failure to the plain data that results.json stores and compares."""

import hashlib
import json
from typing import Any

from llm_conformance.harness.claim import Claim, Failure, token_texts_by_id
from llm_conformance.reports.marks import symptom_tags_of_exception, symptom_tags_of_wrong_value
from llm_conformance.reports.results import Finding, Result


def finding_from_failure(failure: Failure, cell: Result) -> Finding:
    """A Finding with the failure's data. Its summary is still empty."""
    expected, actual = failure.reported_values
    finding = Finding(
        summary="",
        input=failure.input,
        expected=expected,
        actual=actual,
        status=failure.status,
        kind=failure.kind,
        claim=failure.claim.label,
        ways=[failure.claim.pipeline.name],
        pieces=token_texts_by_id(failure, [failure.input, expected, actual]),
    )
    raised = failure.raised
    finding.marks = (
        symptom_tags_of_exception(raised.type, raised.message, raised.raised_in_function)
        if raised
        else symptom_tags_of_wrong_value(cell, finding)
    )
    return finding


def stable_case_id(claim: Claim, input: Any) -> str:
    """An id that is the same in every run with this claim, pipeline and input."""
    case = json.dumps([claim.label, claim.original_claim.pipeline.name, input])
    return hashlib.sha256(case.encode()).hexdigest()[:12]
