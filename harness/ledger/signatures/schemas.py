"""Signatures of faults in how servers enforce a JSON schema. docs/ledger.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_conformance.harness.ledger.signatures import Signature


@dataclass(frozen=True)
class OptionalPropertyIsRequired(Signature):
    """The valid instance leaves out an optional property, and the output starts like it but then differs.

    Once a grammar has forced the scripted model off its script, the rest of the output is arbitrary.
    """

    name = "requires_optional"
    accepted_input_kinds = ("schema",)
    under: str = ""  # a keyword, such as allOf, that the object's schema must be a member of

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if type(actual) is not str or not actual.startswith(expected[: expected.find(":") + 1]):
            return False
        schemas = list(_objects_in(input["schema"]))
        if self.under:
            schemas = [member for schema in schemas for member in schema.get(self.under, [])]
        return any(
            instance.keys() < schema.get("properties", {}).keys()
            for schema in schemas
            for instance in _objects_in(input["value"])
        )


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(member)
