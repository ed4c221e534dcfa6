"""Signatures: the named predicates with which a ledger entry recognises failures caused by its fault.

A signature is a frozen dataclass in this package, whose fields are the keys of its TOML table.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from llm_conformance.fixtures.model import Model


class ExceptionText(str):
    """An exception as "Type: message". The subclass distinguishes it from text that the runtime returned."""


class Signature(ABC):
    name: ClassVar[str]
    # The input kinds (see inputs.schema.json) that it accepts; None means all.
    accepted_input_kinds: ClassVar[tuple[str, ...] | None] = None
    # If true, `matches` gets the oracle's full output instead of the reported form.
    needs_full_reference_output: ClassVar[bool] = False
    # If true, it recognises its fault on inputs of any size. A failure that it rejects is then a different
    # fault, and must not be shrunk to an input that it matches.
    matches_without_shrinking: ClassVar[bool] = False

    def accepts_input_kind(self, kind: str | None) -> bool:
        return self.accepted_input_kinds is None or kind in self.accepted_input_kinds

    @abstractmethod
    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        """Whether this failure is the known fault. If the runtime raised, `actual` is an ExceptionText."""

    def without_trigger(self, input: Any) -> Any:
        """The input with the fault's trigger removed. If that input still fails, it shows another fault.

        A signature that cannot remove its trigger must match only failures that it explains completely.
        """
        return input

    def for_model(self, model: Model) -> Self:
        """The signature as it applies to one model."""
        return self


def signature_classes_by_name() -> dict[str, type[Signature]]:
    """The predicates that recognise a known fault, by the name that a known-failures file uses for each."""
    for module in pkgutil.iter_modules(__path__, __name__ + "."):
        importlib.import_module(module.name)
    classes = Signature.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    return {cls.name: cls for cls in classes if hasattr(cls, "name")}
