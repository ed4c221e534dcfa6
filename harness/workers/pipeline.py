"""A property's view of a runtime: the objects that it has loaded, and pipelines of operations on them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Unpack

from llm_conformance.adapters.errors import DeclaredAbsent, Raised, Unsupported
from llm_conformance.adapters.protocol import Function
from llm_conformance.adapters.roles import Kind, Role, Traits
from llm_conformance.adapters.validation import traits_with_defaults
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.calls import runtime_api_called_by
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.handles import (
    PipelineStep,
    WorkerObjectHandle,
    loadable_kind_display_name,
    pipeline_name_from_steps,
)
from llm_conformance.harness.workers.together import run_together


class RuntimeView(Protocol):
    """A runtime as properties see it, without its version or its gaps."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str:
        """Where it is installed."""

    @property
    def is_external_server(self) -> bool:
        """Whether it is an external server, which the user started and gave by URL."""

    @property
    def options(self) -> Settings: ...

    def limit(self, name: str) -> Any:
        """The value of a limit that its adapter declares, or None."""

    def provides(self, kind: type[Kind]) -> bool: ...

    def takes(self, kind: type[Kind]) -> Collection[str]:
        """The parameters that the adapter accepts when it loads this kind."""

    def open(self, model: Model, kind: type[Kind] | str, **parameters: Any) -> "Loaded":
        """Loads the model's tokenizer, twin or other kind, once. Raises Unsupported or LoadFailed.

        With the parameter `stand_in`, the adapter is given that model instead.
        """

    def run(
        self,
        handle: WorkerObjectHandle,
        steps: Sequence[PipelineStep],
        inputs: list[Any],
        seconds: float | None,
    ) -> list[Any]: ...

    def raise_unless_runtime_is_at_fault(self, raised: Raised) -> None: ...

    def close(self) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(eq=False, kw_only=True)
class Loaded(WorkerObjectHandle):
    """A model's tokenizer, twin or other kind, loaded in a runtime's worker."""

    runtime: RuntimeView
    model: Model
    variant: Callable[..., "Loaded"]  # loads the same model and kind, with these parameters for the provider
    variants: Collection[str] = ()  # the parameters that the provider takes
    stand_in: Model | None = None  # what the adapter was given in place of the model

    @property
    def served(self) -> Model:
        """The model whose token ids the loaded object uses."""
        return self.stand_in or self.model

    def operations(self, role: Role[Any, Any], **traits: Unpack[Traits]) -> list["Pipeline"]:
        """Every operation of this role that has these traits."""
        traits_with_defaults(role, traits)  # raises on a trait of another role
        return [
            Pipeline(self).then(function)
            for function in self.functions
            if function.operation.role is role and traits.items() <= function.operation.traits.items()
        ]

    def operation(self, role: Role[Any, Any], **traits: Unpack[Traits]) -> "Pipeline":
        """The first matching operation, which is the runtime's main one.

        Raises Unsupported if none matches.
        """
        for pipeline in self.operations(role, **traits):
            return pipeline
        raise Unsupported(
            f"{self.runtime.name} has no {role.name} operation to test for this "
            f"{loadable_kind_display_name(self.kind)}"
        )

    def limit(self, name: str) -> Any:
        return self.runtime.limit(name)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A sequence of calls that a worker makes on an input, and that a repro script can repeat."""

    loaded: Loaded
    steps: tuple[PipelineStep, ...] = ()
    seconds: float | None = None  # the time limit for one input, if it is not --timeout
    prepare: Callable[[Any], Any] | None = None
    inputs_are_independent: bool = False  # so several may run at once
    outputs: dict[str, Any] | None = None  # if it remembers them, by their prepared input

    def then(self, following: "Pipeline | Function", **options: Any) -> "Pipeline":
        """Append another pipeline, or a top-level function, which receives this pipeline's output."""
        steps = following.steps if isinstance(following, Pipeline) else (PipelineStep(following, options),)
        return replace(self, steps=self.steps + steps)

    def after(self, function: Function, **options: Any) -> "Pipeline":
        """Prepend a function, whose output becomes this pipeline's input."""
        return replace(self, steps=(PipelineStep(function, options), *self.steps))

    def given(self, prepare: Callable[[Any], Any]) -> "Pipeline":
        """Convert each input in the harness first. A repro script then contains only the converted input."""
        return replace(self, prepare=prepare)

    def using(self, **options: Any) -> "Pipeline":
        """Add keyword arguments to the last step."""
        last = self.steps[-1]
        return replace(self, steps=(*self.steps[:-1], PipelineStep(last.function, last.options | options)))

    def concurrently(self) -> "Pipeline":
        """Allow several inputs to run at once, if the loaded object can take them."""
        return replace(self, inputs_are_independent=True)

    def remembered(self) -> "Pipeline":
        """Run each input once, so that a property can look at an output before it makes a claim about it."""
        return replace(self, outputs={})

    def within(self, seconds: float) -> "Pipeline":
        """Set the timeout for one input."""
        return replace(self, seconds=seconds)

    @property
    def traits(self) -> Traits:
        """The traits of the pipeline's last operation."""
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
        """The name that findings, stored cases and the ledger's `ways` use for this pipeline."""
        return " > ".join(filter(None, [self.loaded.load.variant, pipeline_name_from_steps(self.steps)]))

    @property
    def call(self) -> str:
        """Describes the pipeline by the runtime's own function names, where the adapter's source has them."""
        calls = [_describe_pipeline_step(step) for step in self.steps if step.takes_loaded_object]
        description = ", then ".join(calls) or f"loading the {loadable_kind_display_name(self.loaded.kind)}"
        variant = self.loaded.load.variant
        return f"{description} ({variant})" if variant else description

    def __call__(self, value: Any = None) -> Any:
        """The output for one input, or a Raised if the runtime failed. No outcome is recorded."""
        [output] = self.run([value])
        if isinstance(output, Raised):
            self.raise_unless_runtime_is_at_fault(output)
        return output

    def run(self, inputs: list[Any]) -> list[Any]:
        """The output for each input.

        The list ends early, with a Raised, at an input that kills the worker.
        """
        prepared, size = list(map(self.prepare_input, inputs)), self.loaded.load.concurrency
        if self.outputs is not None:
            return self._run_remembering(prepared, self.outputs)
        if not self.inputs_are_independent or min(size, len(inputs)) < 2:
            return self._run_steps(self.steps, prepared)
        outputs: list[Any] = []
        for start in range(0, len(prepared), size):
            outputs += self._run_together(prepared[start : start + size])
            if _ends_worker(outputs[-1]):
                break
        return outputs

    def _run_remembering(self, inputs: list[Any], known: dict[str, Any]) -> list[Any]:
        outputs = []
        for input in inputs:
            if (key := repr(input)) not in known:
                [known[key]] = self._run_steps(self.steps, [input])
            outputs.append(known[key])
            if _ends_worker(known[key]):
                break
        return outputs

    def _run_together(self, group: list[Any]) -> list[Any]:
        """An error may be caused by a neighbour, so each input that gets one is run again alone."""
        calls = [[step.function, step.takes_loaded_object, step.options] for step in self.steps]
        [together] = self._run_steps([PipelineStep(run_together, {"steps": calls})], [group])
        outputs: list[Any] = []
        for index, input in enumerate(group):
            answered = [] if isinstance(together, Raised) else together[index]
            outputs += answered or self._run_steps(self.steps, [input])
            if _ends_worker(outputs[-1]):
                return outputs
        # A crash or hang that no single input causes is reported too, unless one input's error may explain
        # it.
        if _ends_worker(together) and not any(isinstance(output, Raised) for output in outputs):
            return [replace(together, message=f"with {len(group)} concurrent requests, {together.message}")]
        return outputs

    def _run_steps(self, steps: Sequence[PipelineStep], inputs: list[Any]) -> list[Any]:
        return self.loaded.runtime.run(self.loaded, steps, inputs, self.seconds)

    def prepare_input(self, input: Any) -> Any:
        return self.prepare(input) if self.prepare else input

    def raise_unless_runtime_is_at_fault(self, raised: Raised) -> None:
        """Raises Unsupported for a documented refusal, and CannotJudge if the runtime is not at fault."""
        for step in self.steps:
            for function in (step.function, *step.options.values()):
                traits = function.operation.traits if hasattr(function, "operation") else {}
                if raised.message in traits.get("refusals", ()):
                    raise DeclaredAbsent("documented-refusal", raised.message)
        self.loaded.runtime.raise_unless_runtime_is_at_fault(raised)


def _ends_worker(output: Any) -> bool:
    return isinstance(output, Raised) and output.type in Raised.CRASH_AND_HANG_TYPES


def _describe_pipeline_step(step: PipelineStep) -> str:
    operations = [value for value in step.options.values() if hasattr(value, "operation")]
    calls = " and ".join(
        dict.fromkeys(filter(None, map(runtime_api_called_by, operations or [step.function])))
    )
    if not calls:
        return str(step)
    return (
        f"{calls} with {', '.join(step.short_keyword_arguments)}" if step.short_keyword_arguments else calls
    )
