"""A runtime, as properties see it: what it loads of a model."""

import inspect
from collections.abc import Collection
from functools import cached_property, partial
from types import ModuleType
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Context, Function
from llm_conformance.adapters.roles import Kind
from llm_conformance.adapters.validation import kind_named
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.options import Options
from llm_conformance.harness.workers.pipeline import Loaded
from llm_conformance.harness.workers.supervisor import LoadFailed, Supervisor


class Runtime(Supervisor):
    """Properties see only the part that `pipeline.RuntimeView` lists."""

    def __init__(self, module: ModuleType, requested: str | None, options: Options) -> None:
        super().__init__(module, requested, options)
        self._opened: dict[str, Loaded | Exception] = {}

    @cached_property
    def providers(self) -> dict[type[Kind], Function]:
        return {function.provides: function for function in self._marked("provides")}

    @property
    def name(self) -> str:
        return self.adapter.name

    @property
    def by_url(self) -> bool:
        return self.adapter.url is not None

    def limit(self, name: str) -> Any:
        return self.adapter.limit(name)

    def provides(self, kind: type[Kind]) -> bool:
        return kind in self.providers

    def open(self, model: Model, kind: type[Kind] | str, **parameters: Any) -> Loaded:
        self._turn_to(model)
        key = _key(kind := kind_named(kind), parameters)
        if key not in self._opened:
            try:
                opened = self._provide(model, kind, parameters)
                self._number(opened)
                self._opened[key] = opened
            except (Unsupported, CannotJudge, LoadFailed) as error:
                self._opened[key] = error
        if isinstance(loaded := self._opened[key], Exception):
            raise loaded
        return loaded

    def takes(self, kind: type[Kind]) -> Collection[str]:
        return inspect.signature(self.providers[kind]).parameters.keys() if kind in self.providers else ()

    def _provide(self, model: Model, kind: type[Kind], parameters: dict[str, Any]) -> Loaded:
        if kind not in self.providers:
            raise Unsupported(f"{self.adapter.name} has no {kind.name} side")
        taken = self.takes(kind)
        for name in parameters.keys() - set(taken):
            raise Unsupported(f"{self.adapter.name} has no {name} {kind.name}")
        options, found = self.options, self.environment
        context = Context(
            self.version,
            found.program,
            options.real_weights,
            options.device,
            options.dtype,
            self.call,
            found.url,
            options.timeout,
        )
        load = self.providers[kind](model, context, **parameters)
        for other in self._opened.values() if kind.is_server else []:
            if isinstance(other, Loaded) and other.load == load:  # the parameters made no difference
                return other
        return Loaded(
            kind, load, runtime=self, model=model, variant=partial(self.open, model, kind), variants=taken
        )

    def _turn_to(self, model: Model) -> None:
        if model is self._model:
            return
        self._unload()
        self._model, self._release = model, None
        self._opened.clear()


def _key(kind: type[Kind], parameters: dict[str, Any]) -> str:
    return repr((kind.name, sorted(parameters.items())))
