"""The classes and decorators with which an adapter declares a runtime.

Workers import this module, so it may use only the standard library.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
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
WritesScripts = Callable[["FailedCase"], Iterable[list[str]]]

# Names of the limits that properties read, each with the meaning of its value.
SPLITS = "splits"  # {"run": n, "text": n}: longer runs and texts are split into pieces before encoding
NAMES_SPARE_ROWS = "names_spare_rows"  # True: an id that has no token decodes to a reserved token's name
STREAM_TRIMS = "stream_trims"  # True: streamed decoding drops a leading space
GREEDY_ONLY = "greedy_only"  # True: as it is run here, its server cannot sample or report log probabilities


@dataclass(frozen=True)
class Limit:
    """A documented limit of a runtime. Properties read it by name, and reports show it."""

    name: str
    value: Any
    description: str
    source: str


@dataclass(frozen=True)
class Url:
    """An external server, given by its URL."""

    option: str  # the command-line option that gives its address, such as "--my-server-url"
    # The environment variable that holds its API key. Operations and repro scripts read it themselves.
    key_variable: str = ""

    def redact(self, text: str) -> str:
        key = os.environ.get(self.key_variable)
        return text.replace(key, f"${self.key_variable}") if key else text


@dataclass(frozen=True)
class Adapter:
    """A runtime. Each adapter module defines one, named ADAPTER.

    The runtime is a Python `module`, a `program` or a `url`. Users give its location with `--python
    NAME=PATH`, with the option named after the program, or with the URL's option.
    """

    name: str
    install: str  # the command that installs it
    module: str = ""  # its import name, if it is a Python package
    program: str = ""  # its executable, if it is not a Python package
    requirements: tuple[str, ...] = ()  # the distributions that repro scripts need, the runtime's own first
    # A script that only a checkout of its source has. With one, the option --NAME-source gives that checkout.
    converter: str = ""
    # Runs in the worker, in place of looking up `module`. Given the program or URL, it returns the version,
    # the path, and then any other version numbers of the same release.
    identify: Callable[[str], tuple[str, ...]] | None = None
    borrows: tuple[ModuleType, ...] = ()  # shared modules whose operations this adapter also offers
    environ: Mapping[str, str] = field(default_factory=dict)
    # Packages that it imports if another runtime has installed them, and that take seconds to import.
    hidden_packages: tuple[str, ...] = ()
    limits: tuple[Limit, ...] = ()
    notes: tuple[str, ...] = ()  # anything that is mocked or replaced, which reports must mention
    # A TOML file of everything that the tested release refuses or lacks. Any other refusal fails the run.
    gaps: Path | None = None
    url: Url | None = None
    # If true, it runs only when --runtime or its URL option selects it, and only for the kinds it provides.
    on_demand: bool = False
    # For a gateway: the runtime behind it, in its tested release. Its known faults show through the gateway.
    backend: str = ""
    # When a specific release is installed: the extras to install, and the requirements that may be left out.
    extras: tuple[str, ...] = ()
    without: tuple[str, ...] = ()

    @property
    def checkout_option(self) -> str:
        return f"--{self.name.replace('.', '-')}-source"

    def redact(self, text: str) -> str:
        """Remove the server's API key from the text."""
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
    timeout: float = 120  # seconds after which a call counts as a hang
    server: str = ""  # what is behind the URL, according to --server
    checkout: Path | None = None  # of the runtime's source, if the user gave one
    budget: Mapping[str, int] = field(default_factory=dict)  # the `requests` and `tokens` for a real model


@dataclass(frozen=True)
class Deployment:
    """What is known about an external server that runs the real model."""

    bits_per_weight: float | None
    uncached_fields: Mapping[str, Any]  # with these in a request, it does not use its prompt cache


@dataclass(frozen=True)
class Load:
    """How a worker loads something: it calls `function(**arguments)`, with each Asset replaced by its Path.

    A function that starts a process must be a `contextlib.contextmanager`.
    """

    function: Function
    arguments: Mapping[str, Any]
    notes: tuple[str, ...] = ()  # for reports: what was used in place of the real model or files
    theirs: bool = False  # the files are the user's own, so a failure to load them is a finding
    # Calls are slow and deterministic. The harness then reuses recent outputs, and tries a ledger entry's
    # stored input before it shrinks a failure.
    memoize: bool = False
    concurrency: int = 1  # how many calls it can serve at once, from as many threads
    slowness: int = 1  # its longest searches try this many times fewer inputs
    variant: str = ""  # prefix for its pipelines' names, when a property tests several loads of one kind
    requirements: tuple[str, ...] = ()  # distributions that repro scripts need, besides the adapter's
    behind: str = ""  # for an external server: NAME[==VERSION] of the runtime whose known faults apply
    deployment: Deployment | None = None


@dataclass(frozen=True)
class Operation(Generic[Input, Output]):
    """The metadata that `operation` attaches to a function. As a decorator, it checks the signature."""

    role: Role[Input, Output]
    traits: Traits  # every trait of the role, with defaults for those not declared
    when: Callable[[Any], Any] | None
    replaces: Function | None
    expected: Callable[[Any], Any] | None
    calls: str = ""

    def __call__(
        self, function: Callable[Concatenate[Loaded, Input, Options], Output]
    ) -> Callable[Concatenate[Loaded, Input, Options], Output]:
        validation.validate_operation_signature(function, self.role, self.replaces)
        function.operation = self  # type: ignore[attr-defined]
        return function


@dataclass(frozen=True)
class FailedCase:
    """What a script template knows about a failure. The model is a tiny one, in float32 on the CPU."""

    operation: Function
    claim: str  # its label, such as "split"
    input: Any  # every string in it is a plain word, so it can be formatted into source code as it is
    options: Mapping[str, Any]  # the operation's keyword arguments
    oracle_options: Mapping[str, Any]  # the same for the oracle, if the runtime computes the expected value
    raised: bool
    expected: Any
    actual: Any
    reported: Any  # `actual` as the finding shows it
    tolerance: float | None
    load: Load
    folder: str  # source code for the path of the bundle's copy of the model's folder; it uses `Path`
    literal: Callable[[Any], str]  # returns source code for any other value
    call: Function  # as in Context


@dataclass(frozen=True)
class Template:
    """The metadata that `template` attaches to a function."""

    operations: tuple[Function, ...]
    claims: tuple[str, ...]
    try_in_worker: bool


def provides(kind: type[Kind] | str) -> Callable[[F], F]:
    """Mark `function(model, context, **parameters) -> Load` as a kind's provider. It runs in the harness."""
    kind_class = validation.look_up_loadable_kind(kind)

    def mark(function: F) -> F:
        validation.validate_provider_signature(function, kind_class)
        function.provides = kind_class  # type: ignore[attr-defined]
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
    """Mark `function(loaded, input)` as implementing a role: `roles.Tokenizer.encode`, or "tokenizer.encode".

    The operation is offered only if `when(loaded)` is true in the worker, and it then hides the operation
    that it `replaces`. If `expected(model)` is true in the harness, `when` is consulted only for old
    releases, so a current build that has lost the feature fails instead of being skipped.

    `calls` names the runtime's function or route in findings. Set it if the body is more than a single call.
    """
    resolved_role = validation.look_up_operation_role(role)
    return Operation(
        resolved_role, validation.traits_with_defaults(resolved_role, traits), when, replaces, expected, calls
    )


def template(
    *operations: Function, claims: Iterable[str], try_in_worker: bool = True
) -> Callable[[WritesScripts], WritesScripts]:
    """Mark `function(case)` as writing short repro scripts for these operations. It runs in the harness.

    It yields alternative scripts, best first, each as a list of lines with imports anywhere among them. The
    harness runs them in the worker, and keeps one that shows the fault. Without `try_in_worker`, for scripts
    that are slow or could damage the worker, it keeps the first. If none is left, it writes a script from the
    operation's source code, so templates are optional.
    """

    def mark(function: WritesScripts) -> WritesScripts:
        function.template_for = Template(operations, tuple(claims), try_in_worker)  # type: ignore[attr-defined]
        return function

    return mark


def functions_marked_with(adapter: ModuleType, mark: str) -> list[Any]:
    """The functions in an adapter's module or package that have the attribute `mark`, in definition order.

    Modules named `legacy` come last, so that their providers override the others.
    """
    submodules = sorted(_submodules(adapter), key=lambda module: is_legacy(module.__name__))
    modules = [*adapter.ADAPTER.borrows, adapter, *submodules]
    values = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if callable(value) and hasattr(value, mark)))


def _submodules(package: ModuleType) -> list[ModuleType]:
    """Import and return every module below a package, at any depth."""
    modules = []
    for module_info in pkgutil.iter_modules(getattr(package, "__path__", []), package.__name__ + "."):
        module = importlib.import_module(module_info.name)
        modules += [module, *_submodules(module)]
    return modules


def is_legacy(module: str) -> bool:
    return "legacy" in module.split(".")[1:]
