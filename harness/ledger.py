"""The ledger of known upstream failures. docs/ledger.md describes the files."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import regex
from packaging.specifiers import SpecifierSet

from llm_conformance.fixtures.facts import FACTS, has_facts
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.errors import UsageError
from llm_conformance.harness.rules import select
from llm_conformance.harness.signatures import Signature, signatures

BUILT_IN = sorted(Path(__file__).with_name("known").glob("*.toml"))

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_FACTS = {"type": "object", "propertyNames": {"enum": list(FACTS)}}
SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "format": {"const": 1},
        "known": {
            "type": "array",
            "items": {
                "type": "object",
                "additionalProperties": False,
                "required": [
                    "id",
                    "runtime",
                    "versions",
                    "property",
                    "claim",
                    "input",
                    "signature",
                    "reason",
                ],
                "properties": {
                    **dict.fromkeys(
                        ["id", "versions", "property", "claim", "reason", "upstream", "ways"], _TEXT
                    ),
                    **dict.fromkeys(["also", "model_type"], _TEXTS),
                    "runtime": {"type": "string"},
                    "input": {},
                    **dict.fromkeys(["only_on", "pinned_on"], _FACTS),
                    "signature": {"type": "object", "required": ["name"], "properties": {"name": _TEXT}},
                },
            },
        },
    },
}


@dataclass(frozen=True, eq=False)
class Entry:
    id: str
    runtime: str
    versions: SpecifierSet
    property: str
    claim: str  # the claim that the pinned input is for
    input: Any
    signature: Signature
    reason: str
    upstream: str | None = None
    also: list[str] = field(default_factory=list)  # other properties that meet the same fault
    model_type: list[str] = field(default_factory=list)
    ways: str = ""  # a pattern for the calls that have the fault, such as those of one cache class
    only_on: dict[str, Any] = field(default_factory=dict)  # facts of the models that have the fault
    # Facts of the models on which the pinned input fails. On others its passing proves nothing.
    pinned_on: dict[str, Any] = field(default_factory=dict)

    def applies(self, runtime: str, version: str, property: str, model: Model) -> bool:
        return (
            runtime == self.runtime
            and property in (self.property, *self.also)
            and (not self.versions or self.versions.contains(version, prereleases=True))
            and has_facts(model, self.only_on | ({"model_type": self.model_type} if self.model_type else {}))
        )

    def covers(self, way: str) -> bool:
        return re.search(self.ways, way) is not None


def read_ledger(files: Iterable[Path]) -> list[Entry]:
    entries = [entry for file in files for entry in _read(file)]
    for name, count in Counter(entry.id for entry in entries).items():
        if count > 1:
            raise UsageError(f"Two ledger entries have the id {name!r}.")
    return entries


def _read(file: Path) -> list[Entry]:
    import jsonschema  # here, since `list` would spend a tenth of its time on it

    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read the ledger {file}: {error}") from error
    problem = jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(SCHEMA).iter_errors(content))
    if problem:
        raise UsageError(f"The ledger {file} is wrong at {problem.json_path}: {problem.message}")
    return [_entry(file, table) for table in content.get("known", [])]


def _entry(file: Path, table: dict[str, Any]) -> Entry:
    parameters, named = dict(table["signature"]), signatures()
    try:
        if (name := parameters.pop("name")) not in named:
            raise ValueError(f"there is no signature {name!r}; choose from {', '.join(sorted(named))}")
        select([table["property"], *table.get("also", [])])
        re.compile(table.get("ways", ""))
        versions, signature = SpecifierSet(table["versions"]), named[name](**parameters)
    except (UsageError, TypeError, ValueError, re.error, regex.error) as error:
        raise UsageError(f"The ledger {file} is wrong in the entry {table['id']!r}: {error}") from error
    return Entry(**{**table, "versions": versions, "signature": signature})
