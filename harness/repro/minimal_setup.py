"""Shrinks a finding's set-up: an exception may not need the model's own files at all."""

import contextlib
from dataclasses import replace

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.harness.claim import Failure, expect_any_result, returns_without_raising
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.rules import claim_input_type
from llm_conformance.harness.workers.supervisor import LoadFailed

TEXT_INPUT_KINDS = ("text", "texts", "run")


def with_minimal_setup(case: ReproCase) -> ReproCase:
    """The same case on the adapter's `minimal` load if that raises the very same exception, or else `case`.

    The expected output belongs to the real model, so the new case requires only that the call returns.
    A crash or a hang is not retried, since that would cost a restart or a timeout.
    """
    failure, pipeline = case.failure, case.failure.claim.pipeline
    raised = failure.raised
    if (
        not (raised and pipeline.steps and "minimal" in pipeline.loaded.variants)
        or raised.type in Raised.CRASH_AND_HANG_TYPES
    ):
        return case
    # An id means nothing in another vocabulary, where it could raise merely for being out of range.
    if claim_input_type(case.property, failure.claim.label, case.runtime.name) not in TEXT_INPUT_KINDS:
        return case
    with contextlib.suppress(Unsupported, CannotJudge, LoadFailed):
        minimal = replace(pipeline, loaded=pipeline.loaded.variant(minimal=True))
        if minimal.run([failure.input]) == [raised]:
            claim = replace(
                failure.claim,
                pipeline=minimal,
                expected=expect_any_result,
                relation=returns_without_raising,
                show=None,
            )
            return replace(case, failure=Failure(claim, failure.input, expect_any_result(None), raised))
    return case
