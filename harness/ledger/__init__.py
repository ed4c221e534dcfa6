"""The ledger of known upstream failures. docs/ledger.md describes the files."""

import difflib
import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import regex
from packaging.specifiers import SpecifierSet

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.facts import Facts, has_facts, require_known_facts
from llm_conformance.fixtures.formats.readable import require_shallow
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.inputs import flaw_in
from llm_conformance.harness.ledger.encoding import ENCODING, TOKENIZING, Encoder
from llm_conformance.harness.ledger.signatures import ExceptionText, Signature, signatures
from llm_conformance.harness.rules import input_kind, properties, suite_of
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import breach_of, read_small

BUILT_IN = sorted(Path(__file__).with_name("known").rglob("*.toml"))
SAME_SIZE = 0.1  # an error is stored with two digits


@dataclass(frozen=True, eq=False)
class Entry:
    """One symptom of a known fault. The symptoms of one fault share its id."""

    id: str
    runtime: str
    versions: SpecifierSet
    property: str
    claim: str  # the claim that the pinned input is for
    input: Any
    signature: Signature
    reason: str
    upstream: str | None = None
    stance: str | None = None  # what upstream takes it for: a "bug", "intended" or "documented"
    basis: str | None = None  # where upstream shows that
    severity: str | None = None  # overrides the severity that is derived from the finding
    also: list[str] = field(default_factory=list)  # other properties that meet the same fault
    claims: list[str] = field(default_factory=list)  # the only claims that do, if not all
    model_type: list[str] = field(default_factory=list)
    ways: str = ""  # a pattern for the calls that have the fault, such as those of one cache class
    only_on: Facts = field(default_factory=dict)  # facts of the models that have the fault
    # Facts of the models on which the pinned input fails. On others its passing proves nothing.
    pinned_on: Facts = field(default_factory=dict)
    max_error: float | None = None  # the fault is never larger
    pinned_error: dict[str, float] = field(default_factory=dict)  # in the tested release, by twin

    def applies(self, runtime: Runtime, model: Model) -> bool:
        return (
            runtime.adapter.name == self.runtime
            and releases.within(runtime.adapter, runtime.versions, self.versions)
            and self.is_about(model)
        )

    def is_about(self, model: Model) -> bool:
        of_its_type = not self.model_type or model.model_type in self.model_type
        return of_its_type and has_facts(model, self.only_on)

    def covers(self, pipeline: str) -> bool:
        return re.search(self.ways, pipeline) is not None

    def matches(self, failure: Failure) -> bool:
        expected, actual = failure.shown
        if failure.raised:
            actual = ExceptionText(actual)
        return self.signature.matches(
            failure.input, failure.expected if self.signature.raw else expected, actual
        )


class Listed:
    """What a ledger lists for one cell."""

    def __init__(self, ledger: list[Entry], runtime: Runtime, model: Model, property: str) -> None:
        self._runtime, self._model, self._property = runtime, model, property
        self._ledger = [entry for entry in ledger if entry.runtime == runtime.adapter.name]
        self._entries = [replace(e, signature=e.signature.for_model(model)) for e in self._of(property)]
        if property in TOKENIZING or suite_of(property) in TOKENIZING:
            self._entries += self._of_encoding()
        self.pinned = [e for e in self._entries if e.property == property and has_facts(model, e.pinned_on)]

    def _of(self, property: str) -> list[Entry]:
        own = [entry for entry in self._ledger if property in (entry.property, *entry.also)]
        return [entry for entry in own if entry.applies(self._runtime, self._model)]

    def _of_encoding(self) -> list[Entry]:
        """The faults of the runtime's `encode`, as this property meets them."""
        encoder, named = Encoder(self._runtime, self._model), self._of(self._property)
        return [
            replace(entry, signature=encoder.add(entry.signature, entry.ways), ways="", claims=[])
            for entry in self._of(ENCODING)
            if entry not in named
        ]

    def reading(self, claim: str) -> list[Entry]:
        kind = input_kind(self._property, claim, self._runtime.adapter.name)
        return [e for e in self._entries if e.signature.reads(kind) and claim in (e.claims or [claim])]

    def change_in(self, entry: Entry, pinned: Failure) -> str | None:
        """Says so if the pinned input fails by another amount than it does in the tested release."""
        runtime, options = self._runtime, self._runtime.options
        comparable = (options.real_weights, options.device, options.dtype) == (False, "cpu", "float32")
        known = entry.pinned_error.get(self._model.name)
        if not (
            known and comparable and releases.same(releases.tested(runtime.adapter) or "", runtime.version)
        ):
            return None
        if math.isclose(size := pinned.size, known, rel_tol=SAME_SIZE):
            return None
        return (
            f"The ledger entry {entry.id} was not applied to {self._model.name}: its input has e = {known:g} "
            f"in the tested release, and here {pinned.raised or f'e = {size:g}'}."
        )


def read_ledger(
    files: Iterable[Path],
    adapters: Mapping[str, ModuleType] | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Entry]:
    """Raises UsageError on a file that is wrong. An entry that can never apply is only warned of."""
    entries, ids = [], Counter[str]()
    for file in files:
        tables = _read(file)
        ids.update(table["id"] for table in tables)
        for table in _symptoms(tables):
            try:
                entries.append(entry := _entry(table))
                doubts = _doubts(entry, adapters or installed_adapters(), validate=file not in BUILT_IN)
            except (TypeError, ValueError, re.error, regex.error) as error:
                raise UsageError(
                    f"The ledger {file} is wrong in the entry {table['id']!r}: {error}"
                ) from error
            for doubt in doubts:
                warn(f"In the ledger {file}, the entry {entry.id!r} {doubt}")
    for name, count in ids.items():
        if count > 1:
            raise UsageError(f"Two ledger entries have the id {name!r}.")
    return entries


def _read(file: Path) -> list[dict[str, Any]]:
    try:
        content = tomllib.loads(read_small(file, "ledger").decode("utf-8-sig"))
        require_shallow(content)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the ledger {file}: {error}") from error
    if file not in BUILT_IN and (breach := breach_in(content)):  # a test checks the built-in ones
        raise UsageError(f"The ledger {file} is wrong {breach}")
    return content.get("known", [])


def _symptoms(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each entry, followed by a copy of it for each of its `symptom` tables, whose keys take precedence."""
    expanded = []
    for table in tables:
        first = {key: value for key, value in table.items() if key != "symptom"}
        expanded += [first, *(first | symptom for symptom in table.get("symptom", []))]
    return expanded


def breach_in(content: dict[str, Any]) -> str | None:
    """Where a ledger departs from the schema, if it does."""
    schema = json.loads(Path(__file__).with_name("ledger.schema.json").read_bytes())
    return breach_of(schema, content) or breach_of(schema, {"known": _symptoms(content.get("known", []))})


def _entry(table: dict[str, Any]) -> Entry:
    parameters, named = dict(table["signature"]), signatures()
    if (name := parameters.pop("name")) not in named:
        raise ValueError(f"there is no signature {name!r}; choose from {', '.join(sorted(named))}")
    re.compile(table.get("ways", ""))
    for key in ("only_on", "pinned_on"):
        require_known_facts(table.get(key, {}))
    return Entry(
        **{**table, "versions": SpecifierSet(table["versions"]), "signature": named[name](**parameters)}
    )


def _doubts(entry: Entry, adapters: Mapping[str, ModuleType], validate: bool) -> list[str]:
    """Raises ValueError on an input that must not be run."""
    doubts = [_unknown("runtime", entry.runtime, adapters)] * (entry.runtime not in adapters)
    doubts += [
        _unknown("property", id, properties())
        for id in (entry.property, *entry.also)
        if id not in properties()
    ]
    if entry.property not in properties():
        return doubts
    if (kind := input_kind(entry.property, entry.claim, entry.runtime)) is None:
        labels = [label for each in properties()[entry.property] for label in each.inputs]
        return [*doubts, _unknown("claim", entry.claim, labels)]
    if validate and (flaw := flaw_in(entry.input, kind, adapters.get(entry.runtime))):
        raise ValueError(f"its input is not one of the claim {entry.claim!r}: {flaw}")
    if not entry.signature.reads(kind):
        doubts.append(f"has the signature {entry.signature.name}, which never matches an input like its own.")
    return doubts


def _unknown(what: str, name: str, known: Iterable[str]) -> str:
    nearest = "".join(
        f" The nearest is {each!r}." for each in difflib.get_close_matches(name, list(known), 1, 0)
    )
    return f"names the {what} {name!r}, which this installation does not have.{nearest}"
