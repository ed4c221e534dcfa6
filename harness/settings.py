"""The options of a run that a property may depend on."""

from typing import Protocol

from llm_conformance.harness.options import Effort


class Settings(Protocol):
    @property
    def effort(self) -> Effort: ...

    @property
    def seed(self) -> int: ...

    @property
    def protocols(self) -> tuple[str, ...]: ...

    @property
    def real_weights(self) -> bool: ...

    @property
    def device(self) -> str: ...

    @property
    def dtype(self) -> str: ...

    @property
    def timeout(self) -> float: ...

    @property
    def longest_prompt(self) -> int | None: ...
