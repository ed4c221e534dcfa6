"""Manages one runtime's worker: starts it, has it load models and run inputs, and restarts it on a crash."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from packaging.specifiers import SpecifierSet

from llm_conformance.adapters.errors import CannotJudge, Missing, Raised
from llm_conformance.adapters.protocol import Adapter, Function, functions_marked_with, is_legacy
from llm_conformance.fixtures.assets import assets_to_paths
from llm_conformance.fixtures.model import Model
from llm_conformance.harness import environments
from llm_conformance.harness.environments import releases
from llm_conformance.harness.options import Options
from llm_conformance.harness.workers.gaps import RuntimeRelease, read_declared_gaps
from llm_conformance.harness.workers.handles import (
    PipelineStep,
    WorkerObjectHandle,
    loadable_kind_display_name,
    pipeline_name_from_steps,
)
from llm_conformance.harness.workers.process import WorkerDied, WorkerProcess

LOAD_TIMEOUT_SECONDS = 600
RETRIES_TO_CONFIRM_CRASH = (
    2  # a crash that may be an external kill must recur this often to count as a finding
)


class LoadFailed(Exception):
    """The runtime cannot load the user's own files."""

    def __init__(self, runtime: str, handle: WorkerObjectHandle, raised: Raised) -> None:
        super().__init__(f"{runtime} cannot load the {loadable_kind_display_name(handle.kind)}: {raised}")
        self.handle = handle
        self.raised = raised


class WorkerSupervisor:
    def __init__(self, module: ModuleType, requested: str | None, options: Options) -> None:
        self.module = module
        self.adapter: Adapter = module.ADAPTER
        self.requested = requested
        self.options = options
        self.gaps = read_declared_gaps(self.adapter.gaps)
        self._process: WorkerProcess | None = None
        self._model: Model | None = None  # the model under test
        self._release: RuntimeRelease | None = None  # with the gaps for that model
        self._handle_ids: dict[WorkerObjectHandle, int] = {}  # what the current worker has loaded
        self._confirmed_crashes: set[tuple[WorkerObjectHandle, str]] = (
            set()
        )  # pipelines known to crash the worker

    @cached_property
    def _environment(self) -> environments.Environment:
        return environments.find_runtime_environment(self.adapter, self.requested, self.options)

    @cached_property
    def _version_and_path_or_error(self) -> tuple[environments.Environment, list[str], str] | Exception:
        try:
            environment = self._environment
            identity = self._send_request_to_worker(
                "identify", program=str(environment.program or environment.url or "")
            )
        except (Missing, CannotJudge) as error:
            return error
        except (WorkerDied, OSError) as error:
            return CannotJudge(f"The worker process for {self.adapter.name} did not start: {error}")
        if isinstance(identity, Raised):
            return CannotJudge(
                f"Cannot determine the version of {self.adapter.name}{self._at_url_clause}: {identity}"
            )
        if identity is None:
            return Missing(f"{self.adapter.name} is not installed: {self.adapter.install}")
        version, path, *other_versions = identity
        if environment.version not in (None, version, *other_versions):
            return CannotJudge(
                f"{self.adapter.name} {environment.version} was requested, but {path} has {version}."
            )
        return environment, [version, *other_versions], path

    def _version_and_path(self) -> tuple[environments.Environment, list[str], str]:
        if isinstance(self._version_and_path_or_error, Exception):
            raise self._version_and_path_or_error
        return self._version_and_path_or_error

    @property
    def environment(self) -> environments.Environment:
        return self._version_and_path()[0]

    @property
    def version(self) -> str:
        """Raises Missing if the runtime is not installed."""
        return self.versions[0]

    @property
    def versions(self) -> list[str]:
        """Every version number of this release. llama.cpp can have a build number and a semantic version."""
        return self._version_and_path()[1]

    @property
    def path(self) -> str:
        return self._version_and_path()[2]

    @property
    def _at_url_clause(self) -> str:
        return f" at {self._environment.url}" if self._environment.url else ""

    @property
    def release(self) -> RuntimeRelease:
        """Decides whether an exception is a finding, a declared refusal or a problem of our own."""
        if self._release is None:
            old = self.environment.old
            gaps = [
                gap
                for gap in self.gaps.gaps
                if self.gaps.applies(gap, self._model, old)
                and releases.version_is_in_range(self.adapter, self.versions, SpecifierSet(gap.versions))
            ]
            name = f"{self.adapter.name} {self.version}{self._at_url_clause}"
            self._release = RuntimeRelease(name, old, gaps if self.adapter.gaps else None)
        return self._release

    def raise_unless_runtime_is_at_fault(self, raised: Raised) -> None:
        self.release.raise_unless_runtime_is_at_fault(raised)

    def _adapter_functions_with_decorator(self, decorator: str) -> list[Any]:
        """The adapter's functions with this decorator.

        Its `legacy` fallbacks are left out for current releases, where they would hide a removed API.
        """
        is_current = self.adapter.gaps and not self._environment.old
        return [
            function
            for function in functions_marked_with(self.module, decorator)
            if not (is_current and is_legacy(function.__module__))
        ]

    def _ensure_loaded(self, handle: WorkerObjectHandle) -> int:
        """Loads the handle's object unless the current worker already has. Returns its id in the worker."""
        if self._process and not self._process.is_alive:  # it died while idle
            self.close()
        if handle not in self._handle_ids:
            result = self._load_in_worker(handle)
            if isinstance(result, Raised):
                self.raise_unless_runtime_is_at_fault(result)
                # When a separate process fails to start, only the log has the reason.
                if (self.adapter.program or handle.kind.is_server) and self._process:
                    result = replace(result, message=result.message + self._process.last_log_lines_clause())
                    self.release.raise_if_declared_gap(str(result))
                if handle.load.theirs:
                    raise LoadFailed(self.adapter.name, handle, result)
                raise CannotJudge(
                    f"{self.adapter.name} could not load the {loadable_kind_display_name(handle.kind)} that "
                    f"llm-conformance prepared for it: {result}"
                )
            handle.functions = result
            self._handle_ids[handle] = len(self._handle_ids)
        return self._handle_ids[handle]

    def _load_in_worker(self, handle: WorkerObjectHandle) -> Any:
        operations = [
            function
            for function in self._adapter_functions_with_decorator("operation")
            if function.operation.role.kind is handle.kind
        ]
        expected = [
            function
            for function in operations
            if function.operation.expected and function.operation.expected(self._model)
        ]
        arguments = {
            "function": handle.load.function,
            "arguments": assets_to_paths(handle.load.arguments),
            "operations": operations,
            "expected": [] if self.environment.old else expected,
        }

        def load() -> Any:
            return self._send_request_to_worker("load", handle=len(self._handle_ids), **arguments)

        try:
            return load()
        except WorkerDied as died:
            self._retry_to_rule_out_external_kill(died, load)
            if "SIGKILL" in str(died) or "SIGTERM" in str(died):  # probably not caused by the model
                raise CannotJudge(
                    f"While {self.adapter.name} was loading, {_external_kill_message(died)}"
                ) from None
            return died.outcome

    def _retry_to_rule_out_external_kill(self, died: WorkerDied, retry: Callable[[], Any]) -> None:
        """If the process may have been killed externally, retry. Raises CannotJudge if a retry succeeds."""
        if not died.maybe_killed_externally:
            return
        for _ in range(RETRIES_TO_CONFIRM_CRASH):
            with contextlib.suppress(WorkerDied):
                retry()
                self.close()
                raise CannotJudge(
                    f"A call to {self.adapter.name} succeeded on retry, but the first time "
                    f"{_external_kill_message(died)}"
                )

    def call(self, function: Function, /, **arguments: Any) -> Any:
        """Call a top-level function in the worker, to prepare a test.

        A failure is an error, not a finding.
        """
        try:
            value = self._send_request_to_worker(
                "call", function=function, arguments=assets_to_paths(arguments)
            )
        except WorkerDied as died:
            value = died.outcome
        if isinstance(value, Raised):
            self.raise_unless_runtime_is_at_fault(value)
            raise CannotJudge(f"{function.__name__} failed in {self.adapter.name}: {value}")
        return value

    def run(
        self,
        handle: WorkerObjectHandle,
        steps: Sequence[PipelineStep],
        inputs: list[Any],
        seconds: float | None,
    ) -> list[Any]:
        """The output for each input.

        The list ends early, with a Raised, at an input that kills the worker.
        """
        try:
            return self._run_in_worker(handle, steps, inputs, seconds)
        except WorkerDied as died:
            if (call := (handle, pipeline_name_from_steps(steps))) not in self._confirmed_crashes:
                self._retry_to_rule_out_external_kill(
                    died,
                    partial(self._run_in_worker, handle, steps, inputs[died.index : died.index + 1], seconds),
                )
                if died.maybe_killed_externally:
                    self._confirmed_crashes.add(call)
            before = self.run(handle, steps, inputs[: died.index], seconds) if died.index else []
            return before if len(before) < died.index else [*before, died.outcome]

    def _run_in_worker(
        self,
        handle: WorkerObjectHandle,
        steps: Sequence[PipelineStep],
        inputs: list[Any],
        seconds: float | None,
    ) -> list[Any]:
        calls = [[step.function, step.takes_loaded_object, assets_to_paths(step.options)] for step in steps]
        timeout = seconds or self.options.timeout
        outputs = self._send_request_to_worker(
            "run", timeout, handle=self._ensure_loaded(handle), steps=calls, inputs=inputs
        )
        if isinstance(outputs, Raised):
            raise CannotJudge(f"{pipeline_name_from_steps(steps)} failed in the worker process: {outputs}")
        return outputs

    def _get_or_start_worker(self) -> WorkerProcess:
        if self._process is None:
            self._process = WorkerProcess(self.module, self._environment.python, self.options.real_weights)
        return self._process

    def _send_request_to_worker(
        self, method: str, timeout: float = LOAD_TIMEOUT_SECONDS, /, **arguments: Any
    ) -> Any:
        try:
            return self._get_or_start_worker().request(method, timeout, **arguments)
        except WorkerDied:
            self._process = None
            self._handle_ids.clear()
            raise

    def _unload(self) -> None:
        if self._process and self._handle_ids:
            with contextlib.suppress(WorkerDied):  # the next request then starts a new worker
                self._send_request_to_worker("unload")
        self._handle_ids.clear()

    def close(self) -> None:
        """Stop the worker. Whatever it had loaded is loaded again by a new worker on next use."""
        if self._process:
            self._process.close()
        self._process = None
        self._handle_ids.clear()


def _external_kill_message(died: WorkerDied) -> str:
    causes = "It may have been killed from outside, have run out of memory, or crash only now and then."
    return f"{died.outcome.message}. {causes}"
