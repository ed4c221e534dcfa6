"""What a property states its claims to.

It offers no view of the ledger, the baseline, a runtime's gaps or its version, so none of those can change
what is checked. `search/check.py` implements it.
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
        """Claim that each pipeline gives `expected(x)` for every x of the sources. Returns whether it held.

        Where the right answer is not known, `expected` returns a NotJudged.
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
        """A claim on one input that other claims rely on. It alone does not make a cell pass.

        Its failure is a finding, unless the runtime is declared to lack the `capability` that it tests.
        """

    def blocked_by(self, property: str, reason: str, claim: str | None = None) -> None:
        """A fault that another property reports keeps a part of this one from being judged.

        The harness judges that property too. This cell is an `error` unless that one is `known`.
        """

    def lacks(self, capability: str) -> None:
        """The runtime turned out to lack this. The cell is an `error` unless its gaps.toml declares that."""

    def skip(self, reason: str) -> None:
        """A part of the property does not apply to this model. If no part does, the cell is `unsupported`."""

    def part(self, name: str = "") -> AbstractContextManager[None]:
        """Records an Unsupported, Lacks or CannotJudge from the block, and goes on after it."""

    def note(self, text: str) -> None:
        """Tell the reader something about how the cell was judged."""
