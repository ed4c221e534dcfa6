"""The interface through which a property states its claims. `search/check.py` implements it.

It gives no access to the ledger, the baseline, a runtime's declared gaps or its version, so none of those can
change what is checked.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, Unpack

from llm_conformance.harness.claim import ClaimOptions
from llm_conformance.harness.options import Effort
from llm_conformance.harness.search.sources import Source
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.pipeline import Pipeline


class Check(Protocol):
    @property
    def options(self) -> Settings: ...

    @property
    def effort(self) -> Effort: ...

    def that(
        self,
        label: str,
        pipelines: Pipeline | Iterable[Pipeline],
        expected: Pipeline | Callable[[Any], Any],
        *sources: Source,
        **options: Unpack[ClaimOptions],
    ) -> bool:
        """Claim that each pipeline returns `expected(x)` for every input x. Returns whether the claim held.

        `expected` returns a NotJudged for an input whose correct output is unknown.
        """

    def control(
        self,
        label: str,
        pipeline: Pipeline,
        expected: Pipeline | Callable[[Any], Any],
        input: Any,
        *,
        capability: str | None = None,
        **options: Unpack[ClaimOptions],
    ) -> bool:
        """Check a precondition of other claims on one input. Passing it does not by itself pass the cell.

        A failure is a finding, unless the runtime is declared to lack the given `capability`.
        """

    def blocked_by(self, property: str, reason: str, claim: str | None = None) -> None:
        """Record that a fault reported by another property prevents checking a part of this one.

        The harness then runs that property too. This cell is an `error` unless that one's status is `known`.
        """

    def lacks(self, capability: str) -> None:
        """Record a missing capability. The cell is an `error` unless the runtime's gaps.toml declares it."""

    def is_declared_gap(self, capability: str) -> bool:
        """Whether the runtime's gaps.toml declares that it lacks this for the model."""

    def may_lack(self, capability: str) -> bool:
        """Whether `lacks` would accept that, because the gap is declared or the release is old."""

    def skip(self, reason: str) -> None:
        """Record that a part of the property does not apply.

        If no part applies, the cell is `unsupported`.
        """

    def part(self, name: str = "") -> AbstractContextManager[None]:
        """Catch and record an Unsupported, Lacks or CannotJudge, and continue after the `with` block."""

    def note(self, text: str) -> None:
        """Add a note to the report about how this cell was checked."""

    def measured(self, text: str) -> None:
        """Add a figure that the user should see even if the cell passes."""
