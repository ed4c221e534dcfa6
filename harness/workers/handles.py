"""Names for what a worker holds and calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.adapters.protocol import Function, Load
from llm_conformance.adapters.roles import Kind


@dataclass(eq=False)
class Handle:
    """Stands for something that the worker loads when it is first used, and again after a restart."""

    kind: type[Kind]
    load: Load
    functions: list[Any] = field(default_factory=list)  # the operations that it offers


@dataclass(frozen=True)
class Step:
    function: Function
    options: dict[str, Any]

    @property
    def takes_loaded(self) -> bool:
        """True of operations, and of plain functions whose first parameter is named `loaded`."""
        return hasattr(self.function, "operation") or self.function.__code__.co_varnames[:1] == ("loaded",)

    @property
    def settings(self) -> list[str]:
        """Its options that are short values."""
        plain = {name: value for name, value in self.options.items() if isinstance(value, str | int | float)}
        return [f"{name}={value}" for name, value in plain.items() if len(str(value)) < 40]

    def __str__(self) -> str:
        options = [
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in self.options.items()
            if callable(value) or (isinstance(value, str | int | float) and len(str(value)) < 40)
        ]
        return self.function.__name__ + (f"({', '.join(options)})" if options else "")


def name_of(steps: Sequence[Step]) -> str:
    return " > ".join(str(step) for step in steps if step.takes_loaded) or "load"
