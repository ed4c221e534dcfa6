"""What an adapter declares. Workers import this module, so it needs the standard library alone."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Unsupported(Exception):
    """The runtime or the model lacks a capability. The message says which.

    Functions that run in a worker raise NotImplementedError instead, which a repro script has too.
    """


@dataclass(frozen=True)
class Limit:
    """A documented limit of a runtime. Properties read it by name, and reports show it."""

    name: str
    value: Any
    description: str
    source: str


@dataclass(frozen=True)
class Adapter:
    """A runtime. An adapter's module holds one, named ADAPTER."""

    name: str
    install: str  # the command that installs it
    module: str = ""  # its import name, if it is a Python package
    program: str = ""  # its executable, if it is not
    requirements: tuple[str, ...] = ()  # the distributions that its scripts need; its own comes first
    # Runs in the worker in place of the look-up of `module`: program path -> (version, path), and after
    # those any other number that the same release goes by.
    identify: Callable[[str], tuple[str, ...]] | None = None
    borrows: tuple[ModuleType, ...] = ()  # other modules whose operations are its own too
    environ: Mapping[str, str] = field(default_factory=dict)
    preload: tuple[str, ...] = ()  # slow imports, made while the runtime before it is still judged
    limits: tuple[Limit, ...] = ()
    notes: tuple[str, ...] = ()  # anything stood in for, which reports must mention
    # A TOML file of all that the tested release refuses or lacks. With one, whatever else it declines is red.
    gaps: Path | None = None

    def limit(self, name: str) -> Any:
        return next((limit.value for limit in self.limits if limit.name == name), None)


@dataclass(frozen=True)
class Context:
    """What a provider may need to know besides the model."""

    version: str
    program: Path | None
    real_weights: bool
    device: str
    dtype: str
    # Calls a plain function in this runtime's worker: call(function, **arguments).
    call: Function


@dataclass(frozen=True)
class Load:
    """How a worker loads a subject: `function(**arguments)`, where an Asset arrives as its Path.

    A function that owns a process is a `contextlib.contextmanager`.
    """

    function: Function
    arguments: Mapping[str, Any]
    notes: tuple[str, ...] = ()  # what stands in for the real thing
    theirs: bool = False  # the files are the user's own, so a failure to load them is a finding


@dataclass(frozen=True)
class Operation:
    subject: str
    role: str
    traits: Mapping[str, Any]
    when: Callable[[Any], Any] | None
    replaces: Function | None
    expected: Callable[[Any], Any] | None = None


def provides(subject: str) -> Callable[[F], F]:
    """Mark `function(model, context, **parameters) -> Load`. It runs in the harness."""

    def mark(function: F) -> F:
        function.provides = subject  # type: ignore[attr-defined]
        return function

    return mark


def operation(
    role: str,
    *,
    when: Callable[[Any], Any] | None = None,
    replaces: Function | None = None,
    expected: Callable[[Any], Any] | None = None,
    **traits: Any,
) -> Callable[[F], F]:
    """Mark `function(loaded, input)` as one way to do `role`, such as "tokenizer.encode".

    It is offered only if `when(loaded)` is true in the worker, and then hides the one it `replaces`.
    Where `expected(model)` is true in the harness, only an old release is asked `when`: a build that has
    lost the feature then fails, where it would else go unjudged.
    """
    subject, name = role.split(".")

    def mark(function: F) -> F:
        function.operation = Operation(subject, name, traits, when, replaces, expected)  # type: ignore[attr-defined]
        return function

    return mark


def marked(adapter: ModuleType, mark: str) -> list[Any]:
    """The functions with this mark in an adapter's module or package, in order of definition.

    Those of a module named `legacy` come last, so that its providers override the others.
    """
    found = pkgutil.iter_modules(getattr(adapter, "__path__", []), adapter.__name__ + ".")
    names = sorted((module.name for module in found), key=lambda name: name.endswith(".legacy"))
    modules = [*adapter.ADAPTER.borrows, adapter, *map(importlib.import_module, names)]
    values = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if callable(value) and hasattr(value, mark)))
