"""Schemas with valid and nearly valid instances, and the claim options for judging responses under them."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from llm_conformance.harness.api import ClaimOptions, Failure, Generated, memoize_with_disk_cache_key
from llm_conformance.suites.shared import json_schemas
from llm_conformance.suites.shared.json_schemas import Schema
from llm_conformance.suites.shared.server import schema_outputs
from llm_conformance.suites.shared.server.schema_outputs import violated_keyword
from llm_conformance.suites.shared.server.scripted_model import request_explainer

# A case has the `schema` of one property, and the `value` that the model generates for it.
SchemaCase = dict[str, Any]
SIMPLEST_INVALID_CASE: SchemaCase = {"schema": {"type": "integer"}, "value": "a"}
SIMPLEST_VALID_CASE: SchemaCase = {"schema": {"type": "integer"}, "value": 1}
TEXTS = ["a", "One Two", 'a "b"', "a\\b/", "a\nb\t", "é語😀", "{a}, [b]:", " a "]


def root_schema(case: SchemaCase) -> Schema:
    """Strict mode wants a closed object whose properties are all required."""
    root = {"type": "object", "properties": {"word": case["schema"]}, "required": ["word"]}
    return json_schemas.with_definitions_at_root(root | {"additionalProperties": False})


def instance_text(case: SchemaCase) -> str:
    return json.dumps({"word": case["value"]}, ensure_ascii=False)


def is_valid(case: SchemaCase) -> bool:
    return json_schemas.is_valid({"word": case["value"]}, root_schema(case))


def response_format(case: SchemaCase) -> dict[str, Any]:
    return {
        "type": "json_schema",
        "json_schema": {"name": "answer", "strict": True, "schema": root_schema(case)},
    }


def _one_change(value: Any) -> Iterator[Any]:
    """Values that differ from this one in one place."""
    yield from (None, "a", 7)
    if isinstance(value, dict):
        yield value | {"zone": 1}
        for key, member in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: changed} for changed in _one_change(member))
    elif isinstance(value, list):
        yield from ([], value + value[:1], value * 4)
        for index, item in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in _one_change(item))
    elif isinstance(value, str):
        yield from ("", value[:1], f"{value}!", value.ljust(13, "a"))
    elif type(value) in (int, float):
        yield from (value + 1, value - 1, value + 0.5, -21, 221)


@st.composite
def _cases(draw: st.DrawFn, valid: bool) -> SchemaCase:
    schema = draw(json_schemas.schemas())
    case = {"schema": schema, "value": draw(json_schemas.instances(schema, st.sampled_from(TEXTS)))}
    if draw(st.integers(0, 9)) == 9:
        case["schema"] = json_schemas.behind_reference(schema, "Word")
    if valid:
        return case
    by_keyword: dict[str, SchemaCase] = {}
    for value in _one_change(case["value"]):
        if keyword := violated_keyword(instance_text(changed := case | {"value": value}), root_schema(case)):
            by_keyword[keyword] = changed
    assume(by_keyword)  # a schema with many alternatives may accept every change
    # Every grammar knows the types, so the other keywords are more interesting.
    keywords = [keyword for keyword in by_keyword if not keyword.startswith("type")] or list(by_keyword)
    return by_keyword[draw(st.sampled_from(keywords))]


@memoize_with_disk_cache_key
def random_cases(valid: bool) -> Generated:
    return Generated(_cases(valid), 96, shrinker=_without_other_keywords)


def _without_other_keywords(case: SchemaCase, first_failing: Any) -> SchemaCase:
    """Moves into the part of the schema that fails, and then drops its keywords one at a time."""
    for _ in range(12):
        if (smaller := next(filter(lambda each: first_failing([each]), _simpler_cases(case)), None)) is None:
            break
        case = smaller
    return case


def _simpler_cases(case: SchemaCase) -> Iterator[SchemaCase]:
    schema, value = case["schema"], case["value"]
    inner = [*schema.get("$defs", {}).values(), *schema.get("anyOf", [])[:1], *schema.get("allOf", [])]
    yield from ({"schema": member, "value": value} for member in inner)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            members = schema.get("properties") or dict(enumerate(schema.get("prefixItems", [])))
            if isinstance(
                member := members.get(key, schema.get("items", schema.get("additionalProperties"))), dict
            ):
                yield {"schema": member, "value": item}
    for keyword in schema if isinstance(schema.get("type"), str) and "properties" not in schema else ():
        if keyword not in ("type", "items", "prefixItems", "additionalProperties"):
            yield case | {"schema": {name: kept for name, kept in schema.items() if name != keyword}}


def nothing_invalid_options(describe_request: Callable[[Failure], str]) -> ClaimOptions:
    def keyword(failure: Failure) -> str:
        return violated_keyword(failure.actual["text"], failure.expected["schema"]) or ""

    return {
        "relation": schema_outputs.lets_nothing_invalid_through,
        "show": lambda f: ("a valid instance, or a 4xx", {"violates": keyword(f), "text": f.actual["text"]}),
        "kind": lambda f: f"ignores {keyword(f)}",
        "explain": request_explainer(
            describe_request,
            lambda f: f"The server returned {f.actual['text']!r}, which violates the schema ({keyword(f)}).",
        ),
    }


def unchanged_options(describe_request: Callable[[Failure], str]) -> ClaimOptions:
    return {
        "relation": schema_outputs.is_unchanged_or_refused,
        "show": lambda f: (f.expected["generated"], f.actual["text"]),
        "kind": lambda _: "changes text",
        "explain": request_explainer(
            describe_request,
            lambda f: (
                f"The model was about to generate the valid instance {f.expected['generated']!r}, but the "
                f"server returned {f.actual['text']!r}."
            ),
        ),
    }


def describe_schema(failure: Failure) -> str:
    return f"The schema of `word` is {json.dumps(failure.input['schema'], ensure_ascii=False)}."
