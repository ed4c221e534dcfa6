"""Named predicates by which a ledger entry recognises its fault.

A signature is a frozen dataclass in this package, whose fields are the keys of its TOML table.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from llm_conformance.fixtures.model import Model


class ExceptionText(str):
    """An exception as "Type: message", which must not be taken for a text that the runtime returned."""


class Signature(ABC):
    name: ClassVar[str]
    kinds: ClassVar[tuple[str, ...] | None] = None  # those of inputs.schema.json that it is for; None: all
    raw: ClassVar[bool] = False  # `expected` is what the oracle gave, and not what reports show of it
    # It recognises its fault on an input of any size, so a failure that it rejects must not shrink into it.
    exact: ClassVar[bool] = False

    def reads(self, kind: str | None) -> bool:
        return self.kinds is None or kind in self.kinds

    @abstractmethod
    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        """Whether this failure is the known fault. An exception arrives as an ExceptionText."""

    def without(self, input: Any) -> Any:
        """The input with the fault's trigger taken out. What still fails then is another fault.

        A signature that cannot take its trigger out must match only where it explains all that is wrong.
        """
        return input

    def for_model(self, model: Model) -> Self:
        """The signature as it applies to one model."""
        return self


def signatures() -> dict[str, type[Signature]]:
    for module in pkgutil.iter_modules(__path__, __name__ + "."):
        importlib.import_module(module.name)
    kinds = Signature.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.name: kind for kind in kinds if hasattr(kind, "name")}
