"""What a property holds of a runtime: a loaded subject, and routes of calls on it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import Function, Load, Unsupported
from llm_conformance.harness.wire import Raised

if TYPE_CHECKING:
    from llm_conformance.harness.runtime import Runtime


@dataclass(eq=False)
class Subject:
    """Something of a model that a runtime has loaded, such as its tokenizer."""

    runtime: "Runtime"
    kind: str
    load: Load
    operations: list[Any] = field(default_factory=list)

    def ways(self, role: str, **traits: Any) -> list["Route"]:
        """Every operation of this role that has these traits. A trait that is not declared is False."""
        return [
            Route(self).then(function)
            for function in self.operations
            if function.operation.role == role
            and all(function.operation.traits.get(name, False) == value for name, value in traits.items())
        ]

    def way(self, role: str, **traits: Any) -> "Route":
        """The first of `ways`, which is the runtime's main one."""
        for route in self.ways(role, **traits):
            return route
        raise Unsupported(f"{self.runtime.adapter.name} has no {role} operation for this {self.kind}")

    def limit(self, name: str) -> Any:
        return self.runtime.adapter.limit(name)


@dataclass(frozen=True)
class Step:
    function: Function
    options: dict[str, Any]

    @property
    def takes_subject(self) -> bool:
        """True of operations, and of plain functions whose first parameter is named `subject`."""
        return hasattr(self.function, "operation") or self.function.__code__.co_varnames[:1] == ("subject",)


@dataclass(frozen=True, eq=False)
class Route:
    """Calls that a worker makes one after another on an input, and that a repro script can show."""

    subject: Subject
    steps: tuple[Step, ...] = ()
    seconds: float | None = None

    def then(self, following: "Route | Function", **options: Any) -> "Route":
        """Pass the output on to another route, or to a plain function from `adapters`."""
        steps = following.steps if isinstance(following, Route) else (Step(following, options),)
        return replace(self, steps=self.steps + steps)

    def after(self, function: Function, **options: Any) -> "Route":
        return replace(self, steps=(Step(function, options), *self.steps))

    def using(self, **options: Any) -> "Route":
        """Give keyword arguments to the last step."""
        last = self.steps[-1]
        return replace(self, steps=(*self.steps[:-1], Step(last.function, last.options | options)))

    def within(self, seconds: float) -> "Route":
        return replace(self, seconds=seconds)

    def trait(self, name: str) -> Any:
        """A trait of the route's last operation."""
        return self.function.operation.traits.get(name, False)

    @property
    def functions(self) -> list[Any]:
        return [step.function for step in self.steps]

    @property
    def function(self) -> Any:
        """The route's last operation."""
        return [step.function for step in self.steps if hasattr(step.function, "operation")][-1]

    @property
    def name(self) -> str:
        def show(step: Step) -> str:
            options = [
                f"{name}={getattr(value, '__name__', value)}"
                for name, value in step.options.items()
                if callable(value) or (isinstance(value, str | int | float) and len(str(value)) < 40)
            ]
            return step.function.__name__ + (f"({', '.join(options)})" if options else "")

        return " > ".join(show(step) for step in self.steps if step.takes_subject) or "load"

    def __call__(self, value: Any = None) -> Any:
        """The output for one input, which is a Raised if the runtime failed. Judges nothing."""
        [output] = self.subject.runtime.run(self, [value])
        if isinstance(output, Raised):
            self.raise_unless_finding(output)
        return output

    def raise_unless_finding(self, raised: Raised) -> None:
        """Raises Unsupported on a refusal that is documented, and CannotJudge on a fault of ours."""
        for step in self.steps:
            for function in (step.function, *step.options.values()):
                traits = function.operation.traits if hasattr(function, "operation") else {}
                if raised.message in traits.get("refusals", ()):
                    raise Unsupported(raised.message)
        self.subject.runtime.raise_unless_finding(raised)
