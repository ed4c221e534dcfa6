"""Runs a stored case again."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from types import ModuleType

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.options import Options
from llm_conformance.harness.repro.stored import StoredCase
from llm_conformance.harness.rules import MODEL_LOADING_CLAIM_LABEL, claim_input_type, properties
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.search.check import StoredInput
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.results import Finding, Result, Status


class ReplayVerdict(StrEnum):
    FAILING = "still failing"
    FIXED = "fixed"
    COULD_NOT_RUN = "could not run"


@dataclass(frozen=True)
class ReplayOutcome:
    verdict: ReplayVerdict
    result: Result  # includes the runtime's version
    finding: Finding | None = None  # how it fails now
    reason: str = ""  # why it could not run


def replay(
    case: StoredCase, runtime: str, places: Options, adapters: Mapping[str, ModuleType] | None = None
) -> ReplayOutcome:
    """Run the case's input on `runtime`, which is NAME or NAME==VERSION, ignoring the ledger."""
    cell = Cell(case.model, runtime, case.property)
    if (adapter := (adapters or installed_adapters()).get(cell.runtime_name())) is None:
        raise UsageError(f"There is no runtime {cell.runtime_name()!r} in this installation.")
    if case.property not in properties():
        raise UsageError(f"There is no property {case.property!r} in this release of llm-conformance.")
    if (kind := claim_input_type(case.property, case.claim, cell.runtime_name())) is None:
        raise UsageError(
            f"The property {case.property} has no claim {case.claim!r} in this release of llm-conformance, "
            "so the saved failing case cannot be replayed."
        )
    if input_error := input_validation_error(case.input, kind, adapter):
        raise UsageError(
            f"The saved test case was not run, because its input is not valid for the claim {case.claim!r}: "
            f"{input_error}"
        )
    with Session(case.options(places), adapters) as session:
        result = session.judge(cell, only=StoredInput(case.claim, case.input, case.way))
        failures = [finding for finding in result.findings if finding.status is Status.FAIL]
        if same_claim := [finding for finding in failures if finding.claim == case.claim]:
            return ReplayOutcome(ReplayVerdict.FAILING, result, same_claim[0])
        if failures:
            return ReplayOutcome(ReplayVerdict.COULD_NOT_RUN, result, reason=failures[0].summary)
        if result.status.judged or (
            case.claim == MODEL_LOADING_CLAIM_LABEL and _model_now_loads(session, cell, case, result)
        ):
            return ReplayOutcome(ReplayVerdict.FIXED, result)
    return ReplayOutcome(ReplayVerdict.COULD_NOT_RUN, result, reason=result.reason)


def _model_now_loads(session: Session, cell: Cell, case: StoredCase, result: Result) -> bool:
    if result.status is not Status.UNSUPPORTED:
        return False
    try:
        session.runtime(cell.runtime).open(session.model(cell.model), case.input)
    except (Unsupported, CannotJudge, LoadFailed):
        return False
    return True
