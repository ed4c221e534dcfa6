"""A runtime as properties see it: it loads a model's tokenizer, twin or other kind."""

import inspect
from collections.abc import Collection
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Context, Function
from llm_conformance.adapters.roles import Kind, Port
from llm_conformance.adapters.validation import look_up_loadable_kind
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.options import Options
from llm_conformance.harness.workers.handles import loadable_kind_display_name
from llm_conformance.harness.workers.pipeline import Loaded
from llm_conformance.harness.workers.supervisor import LoadFailed, WorkerSupervisor

# What a runtime does for each kind. It completes the message "this suite cannot make it ...".
TASK_DESCRIPTION_BY_LOADABLE_KIND = {
    "config": "read config.json",
    "twin": "run a model's forward pass directly",
    "checkpoint": "run a checkpoint as it is stored",
    "port": "load a tiny checkpoint that transformers saved",
    "short_head": "run a model with fewer output rows than embedding rows",
    "server": "start an OpenAI-compatible server",
    "architectures": "list the architectures that it supports",
    "files": "inspect a model's files",
}


class Runtime(WorkerSupervisor):
    """Properties see only the part that `pipeline.RuntimeView` lists."""

    def __init__(self, module: ModuleType, requested: str | None, options: Options) -> None:
        super().__init__(module, requested, options)
        self._opened: dict[str, Loaded | Exception] = {}

    @cached_property
    def provider_function_by_kind(self) -> dict[type[Kind], Function]:
        return {
            function.provides: function for function in self._adapter_functions_with_decorator("provides")
        }

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def is_external_server(self) -> bool:
        return self.adapter.url is not None

    def limit(self, name: str) -> Any:
        return self.adapter.limit(name)

    def provides(self, kind: type[Kind]) -> bool:
        return kind in self.provider_function_by_kind

    def open(self, model: Model, kind: type[Kind] | str, **parameters: Any) -> Loaded:
        self._switch_model(model)
        key = _loaded_object_cache_key(kind := look_up_loadable_kind(kind), parameters)
        if key not in self._opened:
            try:
                opened = self._create_handle_for_loading(model, kind, parameters)
                self._ensure_loaded(opened)
                self._opened[key] = opened
            except (Unsupported, CannotJudge, LoadFailed) as error:
                self._opened[key] = error
        if isinstance(loaded := self._opened[key], Exception):
            raise loaded
        return loaded

    def takes(self, kind: type[Kind]) -> Collection[str]:
        return (
            inspect.signature(self.provider_function_by_kind[kind]).parameters.keys()
            if kind in self.provider_function_by_kind
            else ()
        )

    def _create_handle_for_loading(
        self, model: Model, kind: type[Kind], parameters: dict[str, Any]
    ) -> Loaded:
        if kind not in self.provider_function_by_kind:
            task = TASK_DESCRIPTION_BY_LOADABLE_KIND.get(kind.name, f"load a {kind.name}")
            raise Unsupported(
                f"{self.name} is skipped for this check, because this suite cannot make it {task}"
            )
        accepted, parameters = self.takes(kind), dict(parameters)
        stand_in = parameters.pop("stand_in", None)
        for name in parameters.keys() - set(accepted):
            raise Unsupported(
                f"{self.name} is skipped for this check, because its adapter cannot load the "
                f"{loadable_kind_display_name(kind)} with the option {name!r}"
            )
        options, environment = self.options, self.environment
        context = Context(
            self.version,
            environment.program,
            options.real_weights,
            options.device,
            options.dtype,
            self.call,
            environment.url,
            options.timeout,
            options.server,
            options.checkouts.get(self.name),
            options.budget,
        )
        load = self.provider_function_by_kind[kind](stand_in or model, context, **parameters)
        for other in self._opened.values() if kind.is_server else []:
            if isinstance(other, Loaded) and other.load == load:  # the parameters made no difference
                return other
        variant = partial(self.open, model, kind, **({"stand_in": stand_in} if stand_in else {}))
        return Loaded(
            kind, load, runtime=self, model=model, stand_in=stand_in, variant=variant, variants=accepted
        )

    def _switch_model(self, model: Model) -> None:
        if model is self._model:
            return
        if model.architecture and self._model and not self._model.architecture and self.provides(Port):
            self.close()  # a port needs torch, which loading a tokenizer may have hidden from transformers
        self._unload()
        self._model, self._release = model, None
        self._opened.clear()


def _loaded_object_cache_key(kind: type[Kind], parameters: dict[str, Any]) -> str:
    hashable = {name: id(value) if name == "stand_in" else value for name, value in parameters.items()}
    return repr((kind.name, sorted(hashable.items())))
