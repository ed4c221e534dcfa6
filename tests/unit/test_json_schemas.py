import json
import re

import jsonschema
from hypothesis import strategies as st

from llm_conformance.harness.search.drawing import generate_examples
from llm_conformance.suites.shared import json_schemas
from llm_conformance.suites.shared.server import schema_cases
from llm_conformance.suites.tools.messages import parameters_schema


def test_schemas_are_well_formed_and_use_the_common_keywords():
    pairs = json_schemas.schemas().flatmap(
        lambda schema: st.tuples(
            st.just(schema), json_schemas.instances(schema, st.sampled_from(["a", "abc"]))
        )
    )
    examples = generate_examples(pairs, 150, "0")
    for schema, instance in examples:
        jsonschema.validate(instance, schema)
    keywords = set(re.findall(r'"(\w+)":', json.dumps([schema for schema, _ in examples])))
    assert keywords >= {"enum", "const", "pattern", "format", "anyOf", "oneOf", "prefixItems", "required"}
    assert any(isinstance(schema.get("type"), list) for schema, _ in examples)


def test_a_schema_that_rejects_its_argument_is_replaced():
    reference = json_schemas.behind_reference({"type": "integer"}, "Count")
    call = {"arguments": {"count": 1, "word": "a"}, "schemas": {"count": reference, "word": {"const": "b"}}}
    jsonschema.validate(call["arguments"], parameters := parameters_schema(call))
    assert parameters["$defs"] == {"Count": {"type": "integer"}}
    assert parameters["properties"]["word"]["type"] == "string"


def test_a_stored_schema_with_a_foreign_reference_is_not_valid():
    assert not json_schemas.is_valid(1, {"$ref": "other.json"})


def test_a_schema_that_accepts_every_change_gives_no_invalid_case():
    cases = generate_examples(schema_cases.random_cases(False).strategy, 96, "20")  # this seed draws one
    assert [schema_cases.is_valid(case) for case in cases] == [False] * 96
