"""A wrong prompt is reported beside the valid one that it is closest to."""

import pytest

from llm_conformance.suites.shared.prompts import with_longest_common_prefix


@pytest.mark.parametrize("actual", ["<user>a <system>b", "<user>a<system>b "])
def test_a_valid_choice_of_role_is_not_shown_as_part_of_the_mistake(actual):
    valid = ["<user>a<developer>b", "<user>a<system>b"]
    assert with_longest_common_prefix(valid, actual) == "<user>a<system>b"
