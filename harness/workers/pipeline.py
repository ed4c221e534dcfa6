"""What a property holds of a runtime: something that it has loaded, and pipelines of operations on that."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Unpack

from llm_conformance.adapters.errors import DeclaredAbsent, Raised, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Kind, Role, Traits
from llm_conformance.adapters.validation import all_traits
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.calls import call_in
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.handles import Handle, Step, name_of


class RuntimeView(Protocol):
    """A runtime as properties see it, without its version or its gaps."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str:
        """Where it is installed."""

    @property
    def by_url(self) -> bool:
        """Whether it is a server that someone else runs."""

    @property
    def options(self) -> Settings: ...

    def limit(self, name: str) -> Any:
        """The value of a limit that its adapter declares, or None."""

    def provides(self, kind: type[Kind]) -> bool: ...

    def takes(self, kind: type[Kind]) -> Collection[str]:
        """The parameters of its provider of that kind."""

    def open(self, model: Model, kind: type[Kind] | str, **parameters: Any) -> "Loaded":
        """The model's tokenizer, twin or the like, loaded once. Raises Unsupported or LoadFailed."""

    def run(
        self, handle: Handle, steps: Sequence[Step], inputs: list[Any], seconds: float | None
    ) -> list[Any]: ...

    def raise_unless_finding(self, raised: Raised) -> None: ...

    def close(self) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(eq=False, kw_only=True)
class Loaded(Handle):
    """A model's tokenizer, twin or the like, in a runtime's worker."""

    runtime: RuntimeView
    model: Model
    variant: Callable[..., "Loaded"]  # the same model's, with these parameters given to the provider
    variants: Collection[str] = ()  # the parameters that the provider takes

    def operations(self, role: Role[Any, Any], **traits: Unpack[Traits]) -> list["Pipeline"]:
        """Every operation of this role that has these traits."""
        all_traits(role, traits)  # raises on a trait of another role
        return [
            Pipeline(self).then(function)
            for function in self.functions
            if function.operation.role is role and traits.items() <= function.operation.traits.items()
        ]

    def operation(self, role: Role[Any, Any], **traits: Unpack[Traits]) -> "Pipeline":
        """The first of `operations`, which is the runtime's main one."""
        for pipeline in self.operations(role, **traits):
            return pipeline
        raise Unsupported(f"{self.runtime.name} has no {role.name} operation for this {self.kind.name}")

    def limit(self, name: str) -> Any:
        return self.runtime.limit(name)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Calls that a worker makes one after another on an input, and that a repro script can show."""

    loaded: Loaded
    steps: tuple[Step, ...] = ()
    seconds: float | None = None
    prepare: Callable[[Any], Any] | None = None

    def then(self, following: "Pipeline | Function", **options: Any) -> "Pipeline":
        """Pass the output on to another pipeline, or to a plain function of ours."""
        steps = following.steps if isinstance(following, Pipeline) else (Step(following, options),)
        return replace(self, steps=self.steps + steps)

    def after(self, function: Function, **options: Any) -> "Pipeline":
        return replace(self, steps=(Step(function, options), *self.steps))

    def given(self, prepare: Callable[[Any], Any]) -> "Pipeline":
        """Have the harness turn each input into the first step's. A script then holds only the latter."""
        return replace(self, prepare=prepare)

    def using(self, **options: Any) -> "Pipeline":
        """Give keyword arguments to the last step."""
        last = self.steps[-1]
        return replace(self, steps=(*self.steps[:-1], Step(last.function, last.options | options)))

    def within(self, seconds: float) -> "Pipeline":
        return replace(self, seconds=seconds)

    @property
    def traits(self) -> Traits:
        """Those of the pipeline's last operation."""
        return self.function.operation.traits

    @property
    def functions(self) -> list[Any]:
        return [step.function for step in self.steps]

    @property
    def function(self) -> Any:
        """The pipeline's last operation."""
        return [step.function for step in self.steps if hasattr(step.function, "operation")][-1]

    @property
    def name(self) -> str:
        """As findings, stored cases and the ledger's `ways` have it."""
        return " > ".join(filter(None, [self.loaded.load.variant, name_of(self.steps)]))

    @property
    def call(self) -> str:
        """Its calls in the runtime's own words, as far as the adapter's source shows them."""
        calls = []
        for step in [each for each in self.steps if each.takes_loaded]:
            given = [each for each in step.options.values() if hasattr(each, "operation")]
            own = " and ".join(dict.fromkeys(filter(None, map(call_in, given or [step.function]))))
            calls.append(
                own + f" with {', '.join(step.settings)}" * bool(step.settings) if own else str(step)
            )
        variant = self.loaded.load.variant
        return (", then ".join(calls) or f"loading the {self.loaded.kind.name}") + f" ({variant})" * bool(
            variant
        )

    def __call__(self, value: Any = None) -> Any:
        """The output for one input, which is a Raised if the runtime failed. Judges nothing."""
        [output] = self.run([value])
        if isinstance(output, Raised):
            self.raise_unless_finding(output)
        return output

    def run(self, inputs: list[Any]) -> list[Any]:
        """The output for each input, up to and including the first that kills the worker."""
        return self.loaded.runtime.run(
            self.loaded, self.steps, list(map(self.prepared, inputs)), self.seconds
        )

    def prepared(self, input: Any) -> Any:
        return self.prepare(input) if self.prepare else input

    def raise_unless_finding(self, raised: Raised) -> None:
        """Raises Unsupported on a refusal that is documented, and CannotJudge on a fault of ours."""
        for step in self.steps:
            for function in (step.function, *step.options.values()):
                traits = function.operation.traits if hasattr(function, "operation") else {}
                if raised.message in traits.get("refusals", ()):
                    raise DeclaredAbsent("documented-refusal", raised.message)
        self.loaded.runtime.raise_unless_finding(raised)
