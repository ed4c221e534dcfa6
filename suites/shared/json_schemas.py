"""Random JSON schemas with the keywords that tools and response formats use, and their instances."""

import json
from functools import cache, lru_cache
from typing import Any

import jsonschema
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

Schema = dict[str, Any]
# Some of these are also keys in a JSON schema or in a tool call.
PROPERTY_NAMES = ["count", "file_path", "items", "name", "type", "word"]
ENUM_VALUES: list[Any] = ["fast", "slow", "a b", 'a"b', "é", 1, -12, 1.5, True, None]
MAX_NUMBER = 10**12  # well within the integers that a double holds exactly
FREE_TEXT_FORMAT = "free-text"  # tells hypothesis-jsonschema to use our own strings
FORMATS = {
    "date": st.dates().map(str),
    "uuid": st.uuids(version=4).map(str),
    "email": st.from_regex(r"[a-z]{1,4}@[a-z]{1,4}\.org", fullmatch=True),
}


def _typed(name: str, **optional: SearchStrategy[Any]) -> SearchStrategy[Schema]:
    return st.fixed_dictionaries({"type": st.just(name)}, optional=optional)


def _patterns() -> SearchStrategy[str]:
    """Anchored, since some grammar engines document that they need it."""
    atoms = st.sampled_from(["[a-z]", "[0-9]", r"\d", r"\w", "[A-F0-9]", "(a|bc)", r"\.", "-", "x"])
    repeated = st.builds(str.__add__, atoms, st.sampled_from(["", "+", "?", "{2}", "{1,3}"]))
    return st.lists(repeated, min_size=1, max_size=3).map(lambda parts: f"^{''.join(parts)}$")


@st.composite
def _numbers(draw: st.DrawFn, name: str) -> Schema:
    schema: Schema = {"type": name}
    low = draw(st.integers(-20, 20))
    if key := draw(st.sampled_from(["", "minimum", "exclusiveMinimum"])):
        schema[key] = low
    if key := draw(st.sampled_from(["", "maximum", "exclusiveMaximum"])):
        schema[key] = low + draw(st.integers(6, 200))
    if name == "integer" and draw(st.integers(0, 5)) == 5:
        schema["multipleOf"] = draw(st.integers(2, 5))
    return schema


def _scalars() -> SearchStrategy[Schema]:
    def enums(values: list[Any]) -> SearchStrategy[list[Any]]:
        return st.lists(
            st.sampled_from(values), min_size=1, max_size=3, unique_by=lambda v: v == 1 or repr(v)
        )

    strings = [value for value in ENUM_VALUES if isinstance(value, str)]
    return st.one_of(
        _typed("string"),
        _numbers("integer"),
        _numbers("number"),
        _typed("boolean"),
        _typed("string", minLength=st.integers(1, 2), maxLength=st.integers(3, 12)),
        st.builds(lambda pattern: {"type": "string", "pattern": pattern}, _patterns()),
        st.builds(lambda name: {"type": "string", "format": name}, st.sampled_from(list(FORMATS))),
        st.builds(lambda values: {"type": "string", "enum": values}, enums(strings)),
        st.builds(lambda values: {"enum": values}, enums(ENUM_VALUES)),
        st.builds(lambda value: {"const": value}, st.sampled_from(ENUM_VALUES)),
    )


@st.composite
def object_schemas(draw: st.DrawFn, members: SearchStrategy[Schema]) -> Schema:
    """The required properties come first, since a grammar may allow no other order."""
    names = draw(st.lists(st.sampled_from(PROPERTY_NAMES), min_size=1, max_size=3, unique=True))
    required = names[: len(names) - draw(st.integers(0, len(names)))]
    schema = {"type": "object", "properties": {name: draw(members) for name in names}, "required": required}
    return schema | draw(st.sampled_from([{}, {"additionalProperties": False}]))


def _composites(members: SearchStrategy[Schema]) -> SearchStrategy[Schema]:
    alternatives = st.lists(
        st.sampled_from(["string", "null", "integer", "boolean"]), min_size=2, max_size=2, unique=True
    )
    sizes = {"minItems": st.integers(0, 1), "maxItems": st.integers(1, 3), "uniqueItems": st.just(True)}
    return st.one_of(
        st.builds(lambda types: {"type": types}, alternatives),
        st.builds(lambda items, array: array | {"items": items}, members, _typed("array", **sizes)),
        object_schemas(members),
        st.builds(lambda member: {"anyOf": [member, {"type": "null"}]}, members),
        st.builds(lambda types: {"oneOf": [{"type": name} for name in types]}, alternatives),
        st.builds(lambda member: {"allOf": [member]}, members),
        st.builds(lambda member: {"type": "object", "additionalProperties": member}, members),
        st.lists(members, min_size=1, max_size=2).map(
            lambda items: {
                "type": "array",
                "prefixItems": items,
                "minItems": len(items),
                "maxItems": len(items),
            }
        ),
    )


@cache
def schemas() -> SearchStrategy[Schema]:
    """Up to two levels of nesting, and no references: see `behind_reference`."""
    scalars = _scalars()
    nested = _composites(scalars)
    choices = st.sampled_from([scalars, nested, scalars, _composites(st.one_of(nested, scalars))])
    return choices.flatmap(lambda strategy: strategy)


def behind_reference(schema: Schema, name: str) -> Schema:
    """As pydantic writes a nested model. `with_definitions_at_root` completes it."""
    return {"$ref": f"#/$defs/{name}", "$defs": {name: schema}}


def with_definitions_at_root(schema: Schema) -> Schema:
    """Moves the `$defs` of an object's properties up to the object, where their references point."""
    members = schema["properties"].items()
    definitions = {name: value for _, member in members for name, value in member.get("$defs", {}).items()}
    if not definitions:
        return schema
    properties = {name: {k: v for k, v in member.items() if k != "$defs"} for name, member in members}
    return schema | {"properties": properties, "$defs": definitions}


def is_valid(value: Any, schema: Schema) -> bool:
    """False too if the schema is malformed, as a stored case's may be."""
    return _is_valid_json(json.dumps([value, schema]))


@lru_cache(maxsize=4096)
def _is_valid_json(value_and_schema: str) -> bool:
    from referencing import Registry

    value, schema = json.loads(value_and_schema)
    try:  # an empty registry, so that no reference is ever fetched
        return bool(jsonschema.Draft202012Validator(schema, registry=Registry()).is_valid(value))
    except Exception:  # jsonschema raises whatever the malformed keyword leads to
        return False


def instances(schema: Schema, texts: SearchStrategy[str]) -> SearchStrategy[Any]:
    """Short instances, with keys in the schema's order. Unconstrained strings come from `texts`."""
    from hypothesis_jsonschema import from_schema

    formats = {f"own-{name}": strategy for name, strategy in FORMATS.items()} | {FREE_TEXT_FORMAT: texts}
    values = from_schema(_narrowed(schema), custom_formats=formats, codec="ascii")
    order = list(_property_orders(schema))
    return values.map(lambda value: _tidied(value, order)).filter(lambda value: is_valid(value, schema))


def _narrowed(schema: Schema) -> Schema:
    """A draft 7 schema for the short instances of this one."""
    if isinstance(schema.get("type"), list):
        return {"anyOf": [_narrowed({"type": name}) for name in schema["type"]]}
    for key in ("anyOf", "oneOf", "allOf"):
        if key in schema:
            return {"anyOf": list(map(_narrowed, schema[key]))}
    if "enum" in schema or "const" in schema:
        return schema
    match schema["type"]:
        case "string" if "pattern" in schema:
            return schema | {"pattern": schema["pattern"].replace("+", "{1,4}").replace("$", r"\Z")}
        case "string":
            return schema | {"format": f"own-{schema['format']}" if "format" in schema else FREE_TEXT_FORMAT}
        case "integer" | "number":
            return {"minimum": -MAX_NUMBER, "maximum": MAX_NUMBER} | schema
        case "array" if "prefixItems" in schema:
            return schema | {"items": list(map(_narrowed, schema["prefixItems"]))}
        case "array":
            return {"maxItems": 3} | schema | {"items": _narrowed(schema["items"])}
        case "object":
            members: dict[str, Any] = schema.get("properties") or dict.fromkeys(
                PROPERTY_NAMES[:2], schema["additionalProperties"]
            )
            narrowed = {name: _narrowed(member) for name, member in members.items()}
            return schema | {"properties": narrowed, "additionalProperties": False}
    return schema


def _property_orders(schema: Any) -> Any:
    """The property names of each object in the schema."""
    if isinstance(schema, dict) and isinstance(schema.get("required"), list):
        yield list(schema["properties"])
    if isinstance(schema, dict | list):
        for member in schema.values() if isinstance(schema, dict) else schema:
            yield from _property_orders(member)


def _tidied(value: Any, orders: list[list[str]]) -> Any:
    """Orders the keys, and shortens the floats. One that is a whole number is the same JSON value as that."""
    if isinstance(value, float):
        short = float(f"{value:.6g}") if abs(value) > 1e-9 else 0.0
        return int(short) if short.is_integer() else short
    if isinstance(value, list):
        return [_tidied(item, orders) for item in value]
    if isinstance(value, dict):
        order = next((names for names in orders if value.keys() <= set(names)), sorted(value))
        return {name: _tidied(value[name], orders) for name in order if name in value}
    return value
