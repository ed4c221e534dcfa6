"""Keeps one runtime's worker going: starts it, has it load and run, and starts it again after a crash."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet

from llm_conformance.adapters.errors import CannotJudge, Missing, Raised
from llm_conformance.adapters.protocol import Adapter, Function, is_legacy, marked
from llm_conformance.fixtures.assets import with_paths
from llm_conformance.fixtures.model import Model
from llm_conformance.harness import environments
from llm_conformance.harness.environments import releases
from llm_conformance.harness.options import Options
from llm_conformance.harness.workers.gaps import Release, read_gaps
from llm_conformance.harness.workers.handles import Handle, Step, name_of
from llm_conformance.harness.workers.process import Died, Process

LOAD_SECONDS = 600
CONFIRMATIONS = 2  # how often a death that may have come from outside must recur to be the runtime's


class LoadFailed(Exception):
    """The runtime cannot load the user's own files."""

    def __init__(self, runtime: str, handle: Handle, raised: Raised) -> None:
        super().__init__(f"{runtime} cannot load this model's {handle.kind.name}: {raised}")
        self.handle = handle
        self.raised = raised


class Supervisor:
    def __init__(self, module: ModuleType, requested: str | None, options: Options) -> None:
        self.module = module
        self.adapter: Adapter = module.ADAPTER
        self.requested = requested
        self.options = options
        self.gaps = read_gaps(self.adapter.gaps)
        self._process: Process | None = None
        self._model: Model | None = None  # the one that is being judged
        self._release: Release | None = None  # for that model
        self._held: dict[Handle, int] = {}  # what the present worker has loaded, and under which number
        self._deadly: set[tuple[Handle, str]] = set()  # the calls that were confirmed to kill it

    @cached_property
    def _located(self) -> environments.Environment:
        return environments.locate(self.adapter, self.requested, self.options)

    @cached_property
    def _found(self) -> tuple[environments.Environment, list[str], str] | Exception:
        try:
            environment = self._located
            identity = self._ask("identify", program=str(environment.program or environment.url or ""))
        except (Missing, CannotJudge) as error:
            return error
        except (Died, OSError) as error:
            return CannotJudge(f"The worker of {self.adapter.name} did not start: {error}")
        if isinstance(identity, Raised):
            return CannotJudge(f"Cannot tell the version of {self.adapter.name}{self._at}: {identity}")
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

    @property
    def _at(self) -> str:
        return f" at {self._located.url}" if self._located.url else ""

    @property
    def release(self) -> Release:
        """Tells a finding from a refusal, and from a fault of ours."""
        if self._release is None:
            old = self.environment.old
            gaps = [
                gap
                for gap in self.gaps.gaps
                if self.gaps.applies(gap, self._model, old)
                and releases.within(self.adapter, self.versions, SpecifierSet(gap.versions))
            ]
            name = f"{self.adapter.name} {self.version}{self._at}"
            self._release = Release(name, old, gaps if self.adapter.gaps else None)
        return self._release

    def raise_unless_finding(self, raised: Raised) -> None:
        self.release.raise_unless_finding(raised)

    def _marked(self, mark: str) -> list[Any]:
        """In a build that is not old, a call that has gone is a fault, which `legacy` must not paper over."""
        current = self.adapter.gaps and not self._located.old
        return [f for f in marked(self.module, mark) if not (current and is_legacy(f.__module__))]

    def _number(self, handle: Handle) -> int:
        """Loads it, unless the present worker has."""
        if self._process and not self._process.alive:  # it died while nothing was asked of it
            self.close()
        if handle not in self._held:
            offered = self._load(handle)
            if isinstance(offered, Raised):
                self.raise_unless_finding(offered)
                # Only its log says why another process gave up.
                if (self.adapter.program or handle.kind.is_server) and self._process:
                    offered = replace(offered, message=offered.message + self._process.printed())
                    self.release.raise_if_listed(str(offered))
                if handle.load.theirs:
                    raise LoadFailed(self.adapter.name, handle, offered)
                raise CannotJudge(
                    f"{self.adapter.name} did not load the {handle.kind.name} we gave it: {offered}"
                )
            handle.functions = offered
            self._held[handle] = len(self._held)
        return self._held[handle]

    def _load(self, handle: Handle) -> Any:
        operations = [each for each in self._marked("operation") if each.operation.role.kind is handle.kind]
        expected = [f for f in operations if f.operation.expected and f.operation.expected(self._model)]
        request = {
            "function": handle.load.function,
            "arguments": with_paths(handle.load.arguments),
            "operations": operations,
            "expected": [] if self.environment.old else expected,
        }

        def load() -> Any:
            return self._ask("load", handle=len(self._held), **request)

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

    def run(
        self, handle: Handle, steps: Sequence[Step], inputs: list[Any], seconds: float | None
    ) -> list[Any]:
        """The output for each input, up to and including the first that kills the worker."""
        try:
            return self._run(handle, steps, inputs, seconds)
        except Died as died:
            if (call := (handle, name_of(steps))) not in self._deadly:
                self._confirm(
                    died, partial(self._run, handle, steps, inputs[died.index : died.index + 1], seconds)
                )
                self._deadly |= {call} if died.doubtful else set()
            before = self.run(handle, steps, inputs[: died.index], seconds) if died.index else []
            return before if len(before) < died.index else [*before, died.outcome]

    def _run(
        self, handle: Handle, steps: Sequence[Step], inputs: list[Any], seconds: float | None
    ) -> list[Any]:
        calls = [[step.function, step.takes_loaded, with_paths(step.options)] for step in steps]
        patience = seconds or self.options.timeout
        outputs = self._ask("run", patience, handle=self._number(handle), steps=calls, inputs=inputs)
        if isinstance(outputs, Raised):
            raise CannotJudge(f"{name_of(steps)} failed in the worker: {outputs}")
        return outputs

    def _worker(self) -> Process:
        if self._process is None:
            self._process = Process(self.module, self._located.python, self.options.real_weights)
        return self._process

    def _ask(self, method: str, patience: float = LOAD_SECONDS, /, **arguments: Any) -> Any:
        try:
            return self._worker().ask(method, patience, **arguments)
        except Died:
            self._process = None
            self._held.clear()
            raise

    def _unload(self) -> None:
        if self._process and self._held:
            with contextlib.suppress(Died):  # the next request then starts a new worker
                self._ask("unload")
        self._held.clear()

    def close(self) -> None:
        """End the worker. What it held is loaded again in a fresh one if it is used."""
        if self._process:
            self._process.close()
        self._process = None
        self._held.clear()


def _outside(died: Died) -> str:
    return f"{died.outcome.message}. It may have been killed from outside, or for lack of memory."
