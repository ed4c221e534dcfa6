"""The properties that `suites` declares."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from llm_conformance import suites
from llm_conformance.adapters.protocol import F, Function
from llm_conformance.adapters.registry import FILES
from llm_conformance.harness.errors import UsageError

SUITES = ("roundtrip", "agreement", "special", "pad", "chat", "weights", "cache")
GIVEN = ("check", "model", "runtime", "vocabulary", "oracle", "files")  # any other parameter is a subject
LOADING = "loading"  # the claim, in any property, of a model that a runtime cannot load
VARIANTS = {"reloaded": ("tokenizer", {"reloaded": True})}


@dataclass(frozen=True)
class Rule:
    """One function of a property. A property has several where its sides need different things."""

    id: str
    function: Function
    files: bool
    inputs: Mapping[str, str]  # the kind of each claim's inputs, by its label

    @property
    def needs(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @property
    def subjects(self) -> list[tuple[str, dict[str, Any]]]:
        return [subject_named(name) for name in self.needs if name not in GIVEN]

    @property
    def text(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").partition("\n\n")[0].split())


def subject_named(name: str) -> tuple[str, dict[str, Any]]:
    """The kind of subject that a parameter asks for, and what its provider is given."""
    return VARIANTS.get(name, (name, {}))


def rule(id: str, inputs: Mapping[str, str] | None = None, *, files: bool = False) -> Callable[[F], F]:
    """Make a function a part of the property `id`. The first paragraph of its docstring is the rule.

    It judges the runtimes, or with `files` the model's files alone. docs/architecture.md lists
    the parameters that it can ask for. `inputs` gives, for the label of each claim on a runtime, the kind
    in inputs.schema.json that a stored case or a ledger entry must have.
    """

    def mark(function: F) -> F:
        function.rule = Rule(id, function, files, inputs or {})  # type: ignore[attr-defined]
        return function

    return mark


@cache
def properties() -> dict[str, list[Rule]]:
    modules = pkgutil.iter_modules(suites.__path__, suites.__name__ + ".")
    rules = [
        value.rule
        for module in modules
        if ".test_" in module.name
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(getattr(value, "rule", None), Rule)
    ]
    by_id: dict[str, list[Rule]] = {}
    for each in sorted(rules, key=lambda each: (SUITES.index(suite_of(each.id)), each.files)):
        by_id.setdefault(each.id, []).append(each)
    return by_id


def input_kind(id: str, claim: str, runtime: str) -> str | None:
    """None if the property has no such claim."""
    if runtime == FILES:
        return "files"
    kinds = {label: kind for each in properties()[id] for label, kind in each.inputs.items()}
    return "name" if claim == LOADING else kinds.get(claim)


def suite_of(id: str) -> str:
    return id.partition(".")[0]


def rule_text(id: str, files: bool | None = None) -> str:
    """What holds of the files, or of runtimes, or by default of both."""
    return " ".join(dict.fromkeys(each.text for each in properties()[id] if files in (None, each.files)))


def select(names: Iterable[str]) -> list[str]:
    """The ids of the properties with these ids or suites, or of all if none is named."""
    names = list(names)
    for name in names:
        if name not in properties() and name not in SUITES:
            raise UsageError(f"There is no property or suite {name!r}. `llm-conformance list` shows them.")
    return [id for id in properties() if not names or id in names or suite_of(id) in names]
