"""How a case ends: it holds, it fails (see `claim.Failure`), or it is not judged."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Held:
    """The claim is true of this input."""


@dataclass(frozen=True)
class NotJudged:
    """Nothing is known about the claim on this input. That never counts towards a pass."""

    reason: str  # an id in kebab case, under which results.json counts these
    text: str  # the same as a sentence, for reports
    # "oracle": the right answer is not known. "capability": the runtime is declared to lack `reason`.
    # "runtime": something that the runtime did is in the way. The harness sets this.
    cause: Literal["oracle", "capability", "runtime"] = "oracle"


HELD = Held()
