"""The outcomes of a case: it holds, it fails (see `claim.Failure`), or it is not judged."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CasePassed:
    """The claim is true of this input."""


@dataclass(frozen=True)
class NotJudged:
    """The claim could not be checked on this input. This never counts towards a pass."""

    reason: str  # a kebab-case id, under which results.json counts these cases
    text: str  # the reason in words, for reports
    # "oracle": the correct output is unknown. "capability": the runtime is declared to lack `reason`.
    # "runtime": the runtime's own behaviour prevented the check. Only the harness sets this field.
    cause: Literal["oracle", "capability", "runtime"] = "oracle"


CASE_PASSED = CasePassed()
