"""Everything that is needed to write the repro bundle of a finding."""

from dataclasses import dataclass

from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.results import Finding


@dataclass(frozen=True)
class ReproCase:
    model: Model
    runtime: Runtime
    property: str
    rule: str
    finding: Finding
    failure: Failure  # its claim has the pipeline, which has the Load
