"""The harness's references to the objects that a worker has loaded and the functions that it calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.adapters.protocol import Function, Load
from llm_conformance.adapters.roles import Kind

# What messages call the kinds whose own names would mean nothing to a user.
DISPLAY_NAME_BY_LOADABLE_KIND = {
    "twin": "model",
    "checkpoint": "model",
    "short_head": "model",
    "config": "config.json",
}


def loadable_kind_display_name(kind: type[Kind]) -> str:
    return DISPLAY_NAME_BY_LOADABLE_KIND.get(kind.name, kind.name)


@dataclass(eq=False)
class WorkerObjectHandle:
    """Refers to an object that the worker loads on first use, and loads again after a restart."""

    kind: type[Kind]
    load: Load
    functions: list[Any] = field(default_factory=list)  # the operations that the loaded object supports


@dataclass(frozen=True)
class PipelineStep:
    function: Function
    options: dict[str, Any]

    @property
    def takes_loaded_object(self) -> bool:
        """True for operations, and for other functions whose first parameter is named `loaded`."""
        return hasattr(self.function, "operation") or self.function.__code__.co_varnames[:1] == ("loaded",)

    @property
    def short_keyword_arguments(self) -> list[str]:
        """The options that have short scalar values, each as "name=value"."""
        scalars = {
            name: value for name, value in self.options.items() if isinstance(value, str | int | float)
        }
        return [f"{name}={value}" for name, value in scalars.items() if len(str(value)) < 40]

    def __str__(self) -> str:
        options = [
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in self.options.items()
            if callable(value) or (isinstance(value, str | int | float) and len(str(value)) < 40)
        ]
        return self.function.__name__ + (f"({', '.join(options)})" if options else "")


def pipeline_name_from_steps(steps: Sequence[PipelineStep]) -> str:
    return " > ".join(str(step) for step in steps if step.takes_loaded_object) or "load"
