"""All that is known of a finding, from which its repro bundle is written."""

from dataclasses import dataclass

from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.results import Finding


@dataclass(frozen=True)
class Case:
    model: Model
    runtime: Runtime
    property: str
    rule: str
    finding: Finding
    failure: Failure  # its claim holds the pipeline, and through that the Load
