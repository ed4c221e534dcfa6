"""What an adapter declares. Workers import this module, so it needs the standard library alone."""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llm_conformance.adapters import validation
from llm_conformance.adapters.errors import Unsupported as Unsupported
from llm_conformance.adapters.roles import Input, Kind, Output, Role, Traits

if TYPE_CHECKING:
    from typing import Concatenate, ParamSpec, Unpack

    Options = ParamSpec("Options")

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)
Loaded = TypeVar("Loaded")

# The limits that properties read.
SPLITS = "splits"  # {"run": n, "text": n}: the lengths past which it cuts a text before it encodes
NAMES_SPARE_ROWS = "names_spare_rows"  # True: an id that is no token decodes to a reserved token's name
STREAM_TRIMS = "stream_trims"  # True: its streams drop a leading space


@dataclass(frozen=True)
class Limit:
    """A documented limit of a runtime. Properties read it by name, and reports show it."""

    name: str
    value: Any
    description: str
    source: str


@dataclass(frozen=True)
class Url:
    """A server that someone else runs."""

    option: str  # the one that gives its address, such as "--my-server-url"
    # The environment variable that holds its key. Operations read that themselves, and so do repro scripts.
    key_variable: str = ""

    def redact(self, text: str) -> str:
        key = os.environ.get(self.key_variable)
        return text.replace(key, f"${self.key_variable}") if key else text


@dataclass(frozen=True)
class Adapter:
    """A runtime. An adapter's module holds one, named ADAPTER.

    It needs an interpreter that has its `module`, or a `program`, or a `url`. Users say where each is
    with `--python NAME=PATH`, with the option that has the program's name, and with the URL's option.
    """

    name: str
    install: str  # the command that installs it
    module: str = ""  # its import name, if it is a Python package
    program: str = ""  # its executable, if it is not
    requirements: tuple[str, ...] = ()  # the distributions that its scripts need; its own comes first
    # Runs in the worker in place of the look-up of `module`: program or URL -> (version, path), and after
    # those any other number that the same release goes by.
    identify: Callable[[str], tuple[str, ...]] | None = None
    borrows: tuple[ModuleType, ...] = ()  # other modules whose operations are its own too
    environ: Mapping[str, str] = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()
    notes: tuple[str, ...] = ()  # anything stood in for, which reports must mention
    # A TOML file of all that the tested release refuses or lacks. With one, whatever else it declines is red.
    gaps: Path | None = None
    url: Url | None = None
    # It joins a run only if --runtime or its URL's option names it, and only for the kinds that it provides.
    on_demand: bool = False
    # For an environment of one release: its distribution's extras, and requirements that it can lack.
    extras: tuple[str, ...] = ()
    without: tuple[str, ...] = ()

    def redact(self, text: str) -> str:
        """The text without the server's key."""
        return self.url.redact(text) if self.url else text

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
    url: str | None = None
    timeout: float = 120  # the seconds after which a call is a hang


@dataclass(frozen=True)
class Load:
    """What a worker does to load: `function(**arguments)`, where an Asset arrives as its Path.

    A function that owns a process is a `contextlib.contextmanager`.
    """

    function: Function
    arguments: Mapping[str, Any]
    notes: tuple[str, ...] = ()  # what stands in for the real thing
    theirs: bool = False  # the files are the user's own, so a failure to load them is a finding
    # Its calls are slow, and one input always gives one output. The harness then reuses recent outputs, and
    # tries a ledger entry's own input before it shrinks.
    memoize: bool = False
    variant: str = ""  # goes before the names of its calls, where one property judges several of a kind
    requirements: tuple[str, ...] = ()  # what its scripts need besides the adapter's
    # More files for a bundle, by name: shell(arguments, operation, input, **the operation's options).
    # In these arguments an Asset is its path within the bundle.
    shell: Callable[..., Mapping[str, str]] | None = None


@dataclass(frozen=True)
class Operation(Generic[Input, Output]):
    """What `operation` says of a function. As a decorator, it holds the function to the role's types."""

    role: Role[Input, Output]
    traits: Traits  # all of the role's, declared or not
    when: Callable[[Any], Any] | None
    replaces: Function | None
    expected: Callable[[Any], Any] | None
    calls: str = ""

    def __call__(
        self, function: Callable[Concatenate[Loaded, Input, Options], Output]
    ) -> Callable[Concatenate[Loaded, Input, Options], Output]:
        validation.check_operation(function, self.role, self.replaces)
        function.operation = self  # type: ignore[attr-defined]
        return function


def provides(kind: type[Kind] | str) -> Callable[[F], F]:
    """Mark `function(model, context, **parameters) -> Load`. It runs in the harness."""
    known = validation.kind_named(kind)

    def mark(function: F) -> F:
        validation.check_provider(function, known)
        function.provides = known  # type: ignore[attr-defined]
        return function

    return mark


def operation(
    role: Role[Input, Output] | str,
    *,
    when: Callable[[Any], Any] | None = None,
    replaces: Function | None = None,
    expected: Callable[[Any], Any] | None = None,
    calls: str = "",
    **traits: Unpack[Traits],
) -> Operation[Input, Output]:
    """Mark `function(loaded, input)` as filling a role: `roles.Tokenizer.encode`, or "tokenizer.encode".

    It is offered only if `when(loaded)` is true in the worker, and then hides the one it `replaces`.
    Where `expected(model)` is true in the harness, only an old release is asked `when`: a build that has
    lost the feature then fails, where it would else go unjudged.
    `calls` names the runtime's function or route in findings, where the body is more than one such call.
    """
    known = validation.role_named(role)
    return Operation(known, validation.all_traits(known, traits), when, replaces, expected, calls)


def marked(adapter: ModuleType, mark: str) -> list[Any]:
    """The functions with this mark in an adapter's module or package, at any depth, in order of definition.

    Those of a module named `legacy` come last, so that its providers override the others.
    """
    parts = sorted(_submodules(adapter), key=lambda module: is_legacy(module.__name__))
    modules = [*adapter.ADAPTER.borrows, adapter, *parts]
    values = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if callable(value) and hasattr(value, mark)))


def _submodules(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(getattr(package, "__path__", []), package.__name__ + ".")
    modules = [importlib.import_module(each.name) for each in found]
    return [each for module in modules for each in (module, *_submodules(module))]


def is_legacy(module: str) -> bool:
    return "legacy" in module.split(".")[1:]
