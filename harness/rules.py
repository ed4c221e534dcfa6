"""The properties that `suites` declares."""

import importlib
import inspect
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from llm_conformance.adapters.protocol import F, Function
from llm_conformance.adapters.registry import FILES_RUNTIME
from llm_conformance.adapters.roles import KINDS, Kind
from llm_conformance.reports.errors import UsageError

# The parameters that the harness passes to a rule. Any other one names something that the runtime loads.
PARAMETERS_SUPPLIED_BY_HARNESS = (
    "check",
    "model",
    "runtime",
    "vocabulary",
    "oracle",
    "files",
    "reference",
    "open_runtime",
)
MODEL_LOADING_CLAIM_LABEL = "loading"  # the claim label of the finding that a runtime cannot load a model


@dataclass(frozen=True)
class Rule:
    """One function of a property. A property has several if its parts need different parameters."""

    id: str
    function: Function
    files: bool
    inputs: Mapping[str, str]  # the kind of each claim's inputs, by its label
    reports_loading: type[Kind] | None = None
    opens: type[Kind] | None = None
    real_model: bool = False

    @property
    def parameter_names(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @property
    def objects_to_load(self) -> list[tuple[type[Kind], dict[str, Any]]]:
        return [
            loadable_kind_for_parameter(name)
            for name in self.parameter_names
            if name not in PARAMETERS_SUPPLIED_BY_HARNESS
        ]

    @property
    def kinds(self) -> list[type[Kind]]:
        return [kind for kind, _ in self.objects_to_load] + ([self.opens] if self.opens else [])

    @cached_property
    def file(self) -> Path:
        return Path(inspect.getfile(sys.modules[self.function.__module__])).resolve()

    @property
    def text(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").partition("\n\n")[0].split())


def loadable_kind_for_parameter(parameter: str) -> tuple[type[Kind], dict[str, Any]]:
    """A parameter names a kind, or a switch of a kind's provider, such as `reloaded`."""
    for kind in KINDS.values():
        if parameter == kind.name or parameter in kind.parameters:
            return kind, {} if parameter == kind.name else {parameter: True}
    raise TypeError(
        f"a @rule test function cannot have a parameter named {parameter!r}; docs/architecture.md lists the "
        "supported ones"
    )


def rule(
    id: str,
    inputs: Mapping[str, str] | None = None,
    *,
    files: bool = False,
    reports_loading: type[Kind] | None = None,
    opens: type[Kind] | None = None,
    real_model: bool = False,
) -> Callable[[F], F]:
    """Registers a test function under a property id, such as "cache.prefix". Reports quote the first
    paragraph of its docstring. docs/architecture.md lists the parameters that it can ask for.

    Args:
        inputs: for each `check.that(label, ...)` in the function, the type in inputs.schema.json against
            which a saved failing input with that label is validated.
        files: the function tests the model's files, and no runtime.
        reports_loading: if a runtime cannot load this object, such as a Tokenizer, the failure is reported
            under this property, and not under every other that needs the object.
        opens: the object that the function loads itself, with `runtime.open`.
        real_model: the function tests only a server at --url that runs the real weights.
    """

    def mark(function: F) -> F:
        function.rule = Rule(id, function, files, inputs or {}, reports_loading, opens, real_model)  # type: ignore[attr-defined]
        return function

    return mark


def import_suites_package() -> ModuleType:
    """The `suites` package, which defines the order of the suites."""
    return importlib.import_module("llm_conformance.suites")


def suites_folder() -> Path:
    return Path(import_suites_package().__path__[0]).resolve()


@cache
def properties() -> dict[str, list[Rule]]:
    """The rules of each property, collected from every test_*.py under `suites`."""
    files = [file.relative_to(suites_folder()).with_suffix("") for file in suites_folder().rglob("test_*.py")]
    files.sort(key=lambda file: (_index_or_last(file.parts[0], import_suites_package().FOLDERS), file.parts))
    modules = [
        importlib.import_module(".".join([import_suites_package().__name__, *file.parts])) for file in files
    ]
    marks = [getattr(value, "rule", None) for module in modules for value in vars(module).values()]
    rules = [mark for mark in marks if isinstance(mark, Rule)]
    by_id: dict[str, list[Rule]] = {}
    for each in sorted(
        rules,
        key=lambda each: (
            _index_or_last(suite_of_property(each.id), import_suites_package().SUITES),
            each.files,
        ),
    ):
        by_id.setdefault(each.id, []).append(each)
    return by_id


def _index_or_last(name: str, order: tuple[str, ...]) -> int:
    return (*order, name).index(name)


def suites() -> list[str]:
    return list(dict.fromkeys(map(suite_of_property, properties())))


def claim_input_type(id: str, claim: str, runtime: str) -> str | None:
    """The claim's kind of input in inputs.schema.json, or None if the property has no such claim."""
    if runtime == FILES_RUNTIME:
        return "files"
    kinds = {label: kind for each in properties()[id] for label, kind in each.inputs.items()}
    return "name" if claim == MODEL_LOADING_CLAIM_LABEL else kinds.get(claim)


def suite_of_property(id: str) -> str:
    return id.partition(".")[0]


def property_description(id: str, files: bool | None = None) -> str:
    """The property's description: for the model's files, for runtimes, or by default for both."""
    return " ".join(dict.fromkeys(each.text for each in properties()[id] if files in (None, each.files)))


def property_one_line_description(id: str) -> str:
    """The rule's first sentence."""
    return re.split(r"(?<=\.) ", property_description(id))[0]


def select_property_ids(names: Iterable[str]) -> list[str]:
    """The ids of the properties with these ids or suites, or of all if none is named."""
    names = list(names)
    for name in names:
        if name not in properties() and name not in suites():
            raise UsageError(
                f"There is no property or suite {name!r}. `llm-conformance list` shows the valid names of "
                "checks."
            )
    return [id for id in properties() if not names or id in names or suite_of_property(id) in names]


def why_failure_matters(id: str, claim: str) -> str:
    """Why a wrong result of this property and claim matters."""
    return _read_effects_toml().get(f"{id}: {claim}") or _read_effects_toml().get(id, "")


@cache
def _read_effects_toml() -> dict[str, str]:
    return tomllib.loads((suites_folder() / "effects.toml").read_text(encoding="utf-8"))
