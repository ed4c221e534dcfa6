"""A runtime in its worker."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any, NoReturn

from llm_conformance.adapters.protocol import Adapter, Context, Function, Unsupported, marked
from llm_conformance.fixtures.assets import with_paths
from llm_conformance.fixtures.model import Model
from llm_conformance.harness import environments
from llm_conformance.harness.errors import CannotJudge, Missing
from llm_conformance.harness.gaps import read_gaps
from llm_conformance.harness.options import Options
from llm_conformance.harness.process import Died, Process
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.wire import Raised

LOAD_SECONDS = 600
CONFIRMATIONS = 2  # how often a death that may have come from outside must recur to be the runtime's


class Runtime:
    """Starts its worker on first use, and again after a crash."""

    def __init__(self, module: ModuleType, requested: str | None, options: Options) -> None:
        self.module = module
        self.adapter: Adapter = module.ADAPTER
        self.requested = requested
        self.options = options
        self.gaps = read_gaps(self.adapter.gaps)
        self._process: Process | None = None
        self._model: Model | None = None
        self._subjects: dict[str, Subject | Exception] = {}
        self._ahead: dict[str, Subject] = {}  # those that the worker was told to load
        self._handles: dict[Subject, int] = {}  # those that the present worker holds
        self._deadly: set[Route] = set()  # those that were confirmed to kill it

    @cached_property
    def _located(self) -> environments.Environment:
        return environments.locate(self.adapter, self.requested, self.options)

    @cached_property
    def _found(self) -> tuple[environments.Environment, list[str], str] | Exception:
        try:
            environment = self._located
            identity = self._ask("identify", program=str(environment.program or ""))
        except (Missing, CannotJudge) as error:
            return error
        except (Died, OSError) as error:
            return CannotJudge(f"The worker of {self.adapter.name} did not start: {error}")
        if isinstance(identity, Raised):
            return CannotJudge(f"Cannot tell the version of {self.adapter.name}: {identity}")
        if identity is None:
            return Missing(f"{self.adapter.name} is not installed: {self.adapter.install}")
        version, path, *others = identity
        if environment.version not in (None, version, *others):
            return CannotJudge(
                f"Asked for {self.adapter.name} {environment.version}, but {path} is {version}."
            )
        return environment, [version, *others], path

    def _require(self) -> tuple[environments.Environment, list[str], str]:
        if isinstance(self._found, Exception):
            raise self._found
        return self._found

    @property
    def environment(self) -> environments.Environment:
        return self._require()[0]

    @property
    def version(self) -> str:
        """Raises Missing if the runtime is not installed."""
        return self.versions[0]

    @property
    def versions(self) -> list[str]:
        """Every number that this release goes by."""
        return self._require()[1]

    @property
    def path(self) -> str:
        return self._require()[2]

    @cached_property
    def providers(self) -> dict[str, Function]:
        return {function.provides: function for function in self._marked("provides")}

    def _marked(self, mark: str) -> list[Any]:
        """In a build that is not old, a call that has gone is a fault, which `legacy` must not paper over."""
        current = self.adapter.gaps and not self._located.old
        return [f for f in marked(self.module, mark) if not (current and f.__module__.endswith(".legacy"))]

    def preload(self) -> None:
        """Start the worker on its slow imports, without waiting."""
        with contextlib.suppress(Missing, CannotJudge, OSError):  # `version` says what is wrong
            self._worker().tell("preload")

    @property
    def idle(self) -> bool:
        """Whether the worker runs, and is done with `preload`."""
        return self._process is not None and self._process.idle

    def open_ahead(self, model: Model, wanted: Iterable[tuple[str, dict[str, Any]]]) -> None:
        """Have the worker load these kinds of subject, without waiting. `open` tells what came of it."""
        self._turn_to(model)
        for key, (kind, parameters) in {_key(*each): each for each in wanted}.items():
            with contextlib.suppress(Unsupported):
                self._ahead[key] = self._provide(model, kind, parameters)
        # Only now, since a provider may wait for the worker.
        for load in [subject.load for subject in self._ahead.values()]:
            self._worker().tell("load_ahead", function=load.function, arguments=with_paths(load.arguments))

    def open(self, model: Model, kind: str, **parameters: Any) -> Subject:
        """The model's tokenizer, twin or the like, loaded once. Raises Unsupported or LoadFailed."""
        self._turn_to(model)
        key = _key(kind, parameters)
        if key not in self._subjects:
            try:
                opened = self._ahead.get(key) or self._provide(model, kind, parameters)
                self._handle(opened)
                self._subjects[key] = opened
            except (Unsupported, CannotJudge, LoadFailed) as error:
                self._subjects[key] = error
        subject = self._subjects[key]
        if isinstance(subject, Exception):
            raise subject
        return subject

    def _provide(self, model: Model, kind: str, parameters: dict[str, Any]) -> Subject:
        if kind not in self.providers:
            raise Unsupported(f"{self.adapter.name} has no {kind} side")
        for name in parameters.keys() - inspect.signature(self.providers[kind]).parameters.keys():
            raise Unsupported(f"{self.adapter.name} has no {name} {kind}")
        options = self.options
        context = Context(
            self.version,
            self.environment.program,
            options.real_weights,
            options.device,
            options.dtype,
            self.call,
        )
        return Subject(self, kind, self.providers[kind](model, context, **parameters))

    def _handle(self, subject: Subject) -> int:
        if self._process and not self._process.alive:  # it died while nothing was asked of it
            self.close()
        if subject not in self._handles:
            offered = self._load(subject)
            if isinstance(offered, Raised):
                self.raise_unless_finding(offered)
                if self.adapter.program and self._process:  # only a program's log says why it gave up
                    offered = replace(offered, message=offered.message + self._process.printed())
                    self.raise_if_listed(str(offered))
                if subject.load.theirs:
                    raise LoadFailed(subject, offered)
                raise CannotJudge(
                    f"{self.adapter.name} did not load the {subject.kind} we gave it: {offered}"
                )
            subject.operations = offered
            self._handles[subject] = len(self._handles)
        return self._handles[subject]

    def _load(self, subject: Subject) -> Any:
        operations = [each for each in self._marked("operation") if each.operation.subject == subject.kind]
        expected = [f for f in operations if f.operation.expected and f.operation.expected(self._model)]
        request = {
            "function": subject.load.function,
            "arguments": with_paths(subject.load.arguments),
            "operations": operations,
            "expected": [] if self.environment.old else expected,
        }

        def load() -> Any:
            return self._ask("load", handle=len(self._handles), **request)

        try:
            return load()
        except Died as died:
            self._confirm(died, load)
            if "SIGKILL" in str(died) or "SIGTERM" in str(died):  # no input is to blame here
                raise CannotJudge(f"While {self.adapter.name} was loading, {_outside(died)}") from None
            return died.outcome

    def _confirm(self, died: Died, again: Callable[[], Any]) -> None:
        """Raises CannotJudge if the worker or its server may have been killed from outside."""
        for _ in range(CONFIRMATIONS * died.doubtful):
            with contextlib.suppress(Died):
                again()
                self.close()
                raise CannotJudge(
                    f"In {self.adapter.name}, a call went well when repeated, after {_outside(died)}"
                )

    def call(self, function: Function, /, **arguments: Any) -> Any:
        """Call a plain function in the worker, to prepare a test. Its failure is no finding."""
        try:
            value = self._ask("call", function=function, arguments=with_paths(arguments))
        except Died as died:
            value = died.outcome
        if isinstance(value, Raised):
            self.raise_unless_finding(value)
            raise CannotJudge(f"{function.__name__} failed in {self.adapter.name}: {value}")
        return value

    def run(self, route: Route, inputs: list[Any]) -> list[Any]:
        """The output for each input, up to and including the first that kills the worker."""
        try:
            return self._run(route, inputs)
        except Died as died:
            if route not in self._deadly:
                self._confirm(died, lambda: self._run(route, [inputs[died.index]]))  # noqa: F821
                self._deadly |= {route} if died.doubtful else set()
            before = self.run(route, inputs[: died.index]) if died.index else []
            return before if len(before) < died.index else [*before, died.outcome]

    def _run(self, route: Route, inputs: list[Any]) -> list[Any]:
        handle = self._handle(route.subject)
        steps = [[step.function, step.takes_subject, with_paths(step.options)] for step in route.steps]
        patience = route.seconds or self.options.timeout
        outputs = self._ask("run", patience, handle=handle, steps=steps, inputs=inputs)
        if isinstance(outputs, Raised):
            raise CannotJudge(f"{route.name} failed in the worker: {outputs}")
        return outputs

    def raise_unless_finding(self, raised: Raised) -> None:
        """Raises Unsupported on a refusal that is known, and CannotJudge on a fault that is not a call's."""
        release = f"{self.adapter.name} {self.version}"
        if raised.blame == "unsupported":
            self.decline(raised.message)
        self.raise_if_listed(str(raised))
        if raised.blame == "installation":
            raise CannotJudge(f"{release} cannot import what it needs: {raised}")
        if raised.blame == "adapter" and self.environment.old:
            raise Unsupported(f"{release} lacks this API ({raised})")
        if raised.blame == "adapter":
            raise CannotJudge(f"The adapter does not fit {release}: {raised}")

    def raise_if_listed(self, what: str) -> None:
        """Raises Unsupported if this exception, or this failed control, is a gap of the tested release."""
        if reason := self.gaps.reason(what, self._model, self.environment.old):
            raise Unsupported(reason)

    def decline(self, what: str) -> NoReturn:
        """The adapter finds that the runtime cannot do something. That is red if the tested release can."""
        self.raise_if_listed(what)
        if not self.adapter.gaps or self.environment.old:
            raise Unsupported(what)
        raise CannotJudge(
            f"In {self.adapter.name} {self.version}, {what}. That is no known gap of the tested release."
        )

    def _worker(self) -> Process:
        if self._process is None:
            self._process = Process(self.module, self._located.python, self.options.real_weights)
        return self._process

    def _ask(self, method: str, patience: float = LOAD_SECONDS, /, **arguments: Any) -> Any:
        try:
            self._worker().settle(LOAD_SECONDS)
        except Died:  # in work that nobody waited for, which is not this request's fault
            self.close()
        try:
            return self._worker().ask(method, patience, **arguments)
        except Died:
            self._process = None
            self._handles.clear()
            raise

    def _turn_to(self, model: Model) -> None:
        if model is self._model:
            return
        if self._process and (self._handles or self._ahead):
            self._process.tell("unload")
        self._model = model
        self._subjects.clear()
        self._ahead.clear()
        self._handles.clear()

    def close(self) -> None:
        """End the worker. Subjects are loaded again in a fresh one if they are used."""
        if self._process:
            self._process.close()
        self._process = None
        self._handles.clear()


def _outside(died: Died) -> str:
    return f"{died.outcome.message}. It may have been killed from outside, or for lack of memory."


def _key(kind: str, parameters: dict[str, Any]) -> str:
    return repr((kind, sorted(parameters.items())))


class LoadFailed(Exception):
    """The runtime cannot load the user's own files."""

    def __init__(self, subject: Subject, raised: Raised) -> None:
        super().__init__(f"{subject.runtime.adapter.name} cannot load this model's {subject.kind}: {raised}")
        self.subject = subject
        self.raised = raised
