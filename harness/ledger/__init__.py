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

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.facts import RequiredModelFacts, model_has_facts, validate_model_fact_names
from llm_conformance.fixtures.formats.readable import raise_if_nested_too_deeply
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.inputs import input_validation_error
from llm_conformance.harness.ledger.encoding import (
    ENCODE_PROPERTY_ID,
    PROPERTIES_THAT_TOKENIZE_TEXT,
    BackendEncodingFault,
    RuntimeTokenizerEncode,
)
from llm_conformance.harness.ledger.signatures import ExceptionText, Signature, signature_classes_by_name
from llm_conformance.harness.rules import claim_input_type, properties, suite_of_property
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import describe_schema_violation, read_with_size_limit

BUILT_IN_LEDGERS = sorted(Path(__file__).with_name("known").rglob("*.toml"))
INPUT_KEYS = {"input", "input_json"}  # TOML has no null
RECORDED_LOGIT_ERROR_TOLERANCE = 0.1  # relative; a pinned_error is stored with two significant digits


@dataclass(frozen=True, eq=False)
class Entry:
    """One symptom of a known fault. The symptoms of one fault share its id."""

    id: str
    runtime: str
    versions: SpecifierSet
    property: str
    claim: str  # the claim that `input`, the entry's example of the fault, belongs to
    input: Any
    signature: Signature
    reason: str
    upstream: str | None = None
    stance: str | None = None  # how upstream regards it: as a "bug", "intended" or "documented"
    basis: str | None = None  # the upstream source for the stance
    severity: str | None = None  # overrides the severity that is derived from the finding
    also: list[str] = field(default_factory=list)  # other properties that the same fault makes fail
    claims: list[str] = field(default_factory=list)  # if not empty, the entry applies only to these claims
    model_type: list[str] = field(default_factory=list)
    ways: str = ""  # a regex for the names of the affected pipelines, such as those of one cache class
    only_on: RequiredModelFacts = field(default_factory=dict)  # facts of the models that have the fault
    # Facts of the models on which `input` fails. On other models, a pass does not mean that it is fixed.
    pinned_on: RequiredModelFacts = field(default_factory=dict)
    max_error: float | None = None  # a larger logit error than this is a different fault
    # The logit error of `input` in the tested release, by model name.
    pinned_error: dict[str, float] = field(default_factory=dict)

    def applies(self, runtime: Runtime, model: Model) -> bool:
        return (
            runtime.adapter.name == self.runtime
            and releases.version_is_in_range(runtime.adapter, runtime.versions, self.versions)
            and self.applies_to_model(model)
        )

    def applies_to_model(self, model: Model) -> bool:
        type_matches = not self.model_type or model.model_type in self.model_type
        return type_matches and model_has_facts(model, self.only_on)

    def applies_to_pipeline(self, pipeline: str) -> bool:
        return re.search(self.ways, pipeline) is not None

    def matches(self, failure: Failure) -> bool:
        actual = failure.reported_values[1]
        if failure.raised:
            actual = ExceptionText(actual)
        references = (
            [failure.expected] if self.signature.needs_full_reference_output else failure.valid_outputs
        )
        return any(self.signature.matches(failure.input, expected, actual) for expected in references)


class CellLedger:
    """The ledger entries that apply to one cell."""

    def __init__(
        self, ledger: list[Entry], runtime: Runtime, model: Model, property: str, behind: str = ""
    ) -> None:
        """`behind` is NAME[==VERSION] of the runtime behind an external server, if that is known."""
        self._runtime, self._model, self._property = runtime, model, property
        self._ledger = [entry for entry in ledger if entry.runtime == runtime.adapter.name]
        self._entries = [
            replace(entry, signature=entry.signature.for_model(model))
            for entry in self._entries_for_property(property)
        ]
        tokenizes_text = not {property, suite_of_property(property)}.isdisjoint(PROPERTIES_THAT_TOKENIZE_TEXT)
        if tokenizes_text:
            self._entries += self._entries_for_known_encode_faults()
        self.pinned = [
            entry
            for entry in self._entries
            if entry.property == property and model_has_facts(model, entry.pinned_on)
        ]
        # A gateway or a setting may hide another runtime's faults, so their inputs are not pinned.
        if backend := runtime.adapter.backend:
            self._entries += filter(
                None, map(_through_gateway, _entries_of(backend, ledger, model, property))
            )
            if tokenizes_text:
                self._entries += [
                    replace(entry, signature=BackendEncodingFault(entry.signature), ways="", claims=[])
                    for entry in _entries_of(backend, ledger, model, ENCODE_PROPERTY_ID)
                    if entry.signature.accepts_input_kind("messages")
                ]
        if behind:
            self._entries += _entries_of(behind, ledger, model, property)

    def _entries_for_property(self, property: str) -> list[Entry]:
        of_property = [entry for entry in self._ledger if property in (entry.property, *entry.also)]
        return [entry for entry in of_property if entry.applies(self._runtime, self._model)]

    def _entries_for_known_encode_faults(self) -> list[Entry]:
        """The known faults of the runtime's `encode`, adapted to match the failures of this property."""
        encoder, direct = (
            RuntimeTokenizerEncode(self._runtime, self._model),
            self._entries_for_property(self._property),
        )
        return [
            replace(entry, signature=encoder.add(entry.signature, entry.ways), ways="", claims=[])
            for entry in self._entries_for_property(ENCODE_PROPERTY_ID)
            if entry not in direct
        ]

    def entries_for_claim(self, claim: str) -> list[Entry]:
        """The entries that apply to this claim, and whose signature accepts its type of input."""
        kind = claim_input_type(self._property, claim, self._runtime.adapter.name)
        return [
            entry
            for entry in self._entries
            if entry.signature.accepts_input_kind(kind) and claim in (entry.claims or [claim])
        ]

    def note_if_logit_error_changed(self, entry: Entry, pinned: Failure) -> str | None:
        """A note if the entry's input fails with a different logit error than in the tested release."""
        runtime, options = self._runtime, self._runtime.options
        comparable = (options.real_weights, options.device, options.dtype) == (False, "cpu", "float32")
        recorded = entry.pinned_error.get(self._model.name)
        if not (
            recorded
            and comparable
            and releases.is_same_version(releases.tested_version(runtime.adapter) or "", runtime.version)
        ):
            return None
        if math.isclose(size := pinned.size, recorded, rel_tol=RECORDED_LOGIT_ERROR_TOLERANCE):
            return None
        observed = f"fails with {pinned.raised}" if pinned.raised else f"has a logit error of {size:g}"
        return (
            f"The known-fault entry {entry.id} was not applied to {self._model.name}: its example input has "
            f"a logit error of {recorded:g} in the tested release, but here it {observed}."
        )


def _entries_of(spec: str, ledger: list[Entry], model: Model, property: str) -> list[Entry]:
    """The entries of another runtime. Without a version in `spec`, they are those of the tested release."""
    name, _, version = spec.partition("==")
    adapter = installed_adapters()[name].ADAPTER
    versions = [version or releases.tested_version(adapter) or "0"]
    return [
        replace(entry, signature=entry.signature.for_model(model))
        for entry in ledger
        if entry.runtime == name
        and property in (entry.property, *entry.also)
        and entry.applies_to_model(model)
        and releases.version_is_in_range(adapter, versions, entry.versions)
    ]


def _through_gateway(entry: Entry) -> Entry | None:
    """A gateway sends every conversation to its backend as a chat, whichever protocol it came in."""
    ways = [
        re.escape(protocol + stream)
        for stream in ("", "(stream=True)")
        for protocol in PROTOCOLS
        if entry.applies_to_pipeline(("completions" if protocol == "completions" else "chat") + stream)
    ]
    return replace(entry, ways=f"^({'|'.join(ways)})$") if ways else None


def read_ledger(
    files: Iterable[Path],
    adapters: Mapping[str, ModuleType] | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Entry]:
    """Raises UsageError for an invalid file. An entry that can never apply only causes a warning."""
    entries, ids = [], Counter[str]()
    for file in files:
        tables = _read_ledger_toml_entries(file)
        ids.update(table["id"] for table in tables)
        for table in _one_entry_per_symptom(tables):
            try:
                entries.append(entry := _parse_entry(table))
                warnings = _reasons_entry_cannot_apply(
                    entry, adapters or installed_adapters(), validate=file not in BUILT_IN_LEDGERS
                )
            except (TypeError, ValueError, re.error, regex.error) as error:
                raise UsageError(
                    f"The ledger {file} has an invalid entry {table['id']!r}: {error}"
                ) from error
            for warning in warnings:
                warn(f"In the ledger {file}, the entry {entry.id!r} {warning}")
    for name, count in ids.items():
        if count > 1:
            raise UsageError(
                f"Two ledger entries have the id {name!r}. Each id in the lists of known faults must be "
                "unique."
            )
    return entries


def _read_ledger_toml_entries(file: Path) -> list[dict[str, Any]]:
    try:
        content = tomllib.loads(read_with_size_limit(file, "ledger").decode("utf-8-sig"))
        raise_if_nested_too_deeply(content)
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the ledger {file}: {error}") from error
    # A test validates the built-in files, so runs need not.
    if file not in BUILT_IN_LEDGERS and (schema_error := ledger_schema_error(content)):
        raise UsageError(f"The ledger {file} is invalid {schema_error}")
    return content.get("known", [])


def _one_entry_per_symptom(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each entry, followed by one copy per `symptom` table, with that table's keys overriding the entry's."""
    expanded = []
    for table in tables:
        first = {key: value for key, value in table.items() if key != "symptom"}
        without_input = {key: value for key, value in first.items() if key not in INPUT_KEYS}
        expanded.append(first)
        for symptom in table.get("symptom", []):
            expanded.append((without_input if INPUT_KEYS & symptom.keys() else first) | symptom)
    return expanded


def ledger_schema_error(content: dict[str, Any]) -> str | None:
    """Where and how a ledger violates ledger.schema.json, or None."""
    schema = json.loads(Path(__file__).with_name("ledger.schema.json").read_bytes())
    if error := describe_schema_violation(schema, content):
        return error
    return describe_schema_violation(schema, {"known": _one_entry_per_symptom(content.get("known", []))})


def _parse_entry(table: dict[str, Any]) -> Entry:
    if "input_json" in (table := dict(table)):
        table["input"] = json.loads(table.pop("input_json"))
    parameters, signature_classes = dict(table["signature"]), signature_classes_by_name()
    if (name := parameters.pop("name")) not in signature_classes:
        raise ValueError(
            f"there is no signature {name!r} for matching failures to a known fault; in the ledger entry, "
            f"set signature.name to one of {', '.join(sorted(signature_classes))}"
        )
    re.compile(table.get("ways", ""))
    for key in ("only_on", "pinned_on"):
        validate_model_fact_names(table.get(key, {}))
    return Entry(
        **{
            **table,
            "versions": SpecifierSet(table["versions"]),
            "signature": signature_classes[name](**parameters),
        }
    )


def _reasons_entry_cannot_apply(
    entry: Entry, adapters: Mapping[str, ModuleType], validate: bool
) -> list[str]:
    """The reasons why the entry can never apply. Raises ValueError if its input is not safe to run."""
    warnings = []
    if entry.runtime not in adapters:
        warnings.append(_unknown_name_warning("runtime", entry.runtime, adapters))
    warnings += [
        _unknown_name_warning("property", id, properties())
        for id in (entry.property, *entry.also)
        if id not in properties()
    ]
    if entry.property not in properties():
        return warnings
    if (kind := claim_input_type(entry.property, entry.claim, entry.runtime)) is None:
        labels = [label for rule in properties()[entry.property] for label in rule.inputs]
        return [*warnings, _unknown_name_warning("claim", entry.claim, labels)]
    if validate and (input_error := input_validation_error(entry.input, kind, adapters.get(entry.runtime))):
        raise ValueError(f"its example input is not valid for the claim {entry.claim!r}: {input_error}")
    if not entry.signature.accepts_input_kind(kind):
        warnings.append(
            f"has the signature {entry.signature.name}, which can never match, because it expects another "
            "type of input than the entry's check takes."
        )
    return warnings


def _unknown_name_warning(what: str, name: str, known: Iterable[str]) -> str:
    nearest = "".join(
        f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, list(known), 1, 0)
    )
    return f"names the {what} {name!r}, which this installation does not have.{nearest}"
