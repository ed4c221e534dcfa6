"""An edit to the text of a JSON file changes one value, and no other character."""

import json

from hypothesis import given
from hypothesis import strategies as st
from support import SEEDED

from llm_conformance.harness.fix.json_text import get_json_value, rename_json_key, set_json_value

KEYS = st.sampled_from(["a", "b", '"a": {', "é"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text('{}",:\\ aé'),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@SEEDED
@given(
    st.dictionaries(KEYS, VALUES), st.lists(KEYS, min_size=1, max_size=3), VALUES, st.sampled_from([None, 2])
)
def test_setting_a_value_leaves_the_others_unchanged(content, keys, value, indent):
    text = set_json_value(json.dumps(content, indent=indent), keys, value)
    inner = content = json.loads(json.dumps(content))
    for key in keys[:-1]:
        if not isinstance(inner.get(key), dict):
            inner[key] = {}
        inner = inner[key]
    inner[keys[-1]] = value
    assert json.dumps(json.loads(text)) == json.dumps(content)
    assert get_json_value(text, keys) == value


def test_new_key_copies_the_formatting_of_the_last_key():
    assert set_json_value('{\r\n\t"a" : 1e3\r\n}', ["b"], True) == '{\r\n\t"a" : 1e3,\r\n\t"b" : true\r\n}'


def test_last_occurrence_of_a_duplicate_key_is_changed():
    assert set_json_value('{"a": 1, "a": 2}', ["a"], 3) == '{"a": 1, "a": 3}'


def test_a_key_is_renamed_in_place():
    assert rename_json_key('{"a": {"a": 1.0, "c": 2}}', ["a", "a"], "b") == '{"a": {"b": 1.0, "c": 2}}'
