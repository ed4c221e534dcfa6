"""Findings say where values differ, and each fault is reported once."""

import pytest
from report_support import finding, result

from llm_conformance.reports.causes import group_findings_by_fault
from llm_conformance.reports.differences import (
    describe_first_difference,
    describe_nested_difference,
    format_value_briefly,
)
from llm_conformance.reports.results import Status


def failing(property="p", model="m", runtime="r", **fields):
    return result("fail", model=model, runtime=runtime, property=property, findings=[finding(**fields)])


def test_long_id_lists_name_the_first_different_token():
    expected, pieces = list(range(40)), {str(id): f"<{id}>" for id in range(99)}
    sentence = describe_first_difference(expected, [*expected[:30], 77, *expected[31:]], pieces)
    assert "token 30" in sentence and 'expected [30] ("<30>"), got [77] ("<77>")' in sentence
    assert format_value_briefly([1, 100], pieces) == "[1, 100]"


@pytest.mark.parametrize(
    ("expected", "actual", "ending"),
    [
        ("!", "", 'expected "!", got the end of the text.'),
        ("!b", "b", '"!" is missing.'),
        ("b", "!b", 'got an extra "!".'),
        ("!b", "?b", 'expected "!", got "?".'),
    ],
)
def test_long_texts_name_the_first_different_character(expected, actual, ending):
    sentence = describe_first_difference("a" * 200 + expected, "a" * 200 + actual, {})
    assert sentence == f'First difference at character 200, after "aaaaaaaaaaaa": {ending}'


def test_short_texts_need_no_sentence():
    assert describe_first_difference("a!", "a", {}) == ""


def test_nested_values_name_the_item_that_differs():
    sentence = describe_nested_difference({"ids": [[1], [2, 3]]}, {"ids": [[1], [2, 4]]})
    assert sentence == 'Item ["ids"][1][1] of the result is 4, and should be 3.'


def test_one_change_is_one_cause_across_properties_and_models():
    [cause] = group_findings_by_fault(
        [
            failing("roundtrip.text", input="a long . text", expected="a long . text", actual="a long. text"),
            failing("agreement.decode", "other", input=[662], expected=" .", actual="."),
        ]
    )
    assert cause.properties == ["agreement.decode", "roundtrip.text"] and cause.models == ["other", "m"]


def test_other_changes_and_other_runtimes_are_other_causes():
    results = [failing(), failing(runtime="s"), failing(input="a\tb", expected="a\tb")]
    assert len(group_findings_by_fault(results)) == 3


def test_new_faults_come_first_and_known_ones_group_by_entry():
    known = finding(Status.KNOWN, known={"id": "listed", "reason": "It is listed."})
    results = [*(result("known", property=each, findings=[known]) for each in "ab"), failing()]
    assert [(each.finding.status, len(each.occurrences)) for each in group_findings_by_fault(results)] == [
        ("fail", 1),
        ("known", 2),
    ]


def test_a_link_outlasts_the_seed_and_the_version():
    later = result("fail", version="2", findings=[finding(input="c d", expected="c d", actual="cd")])
    assert len({group_findings_by_fault([each])[0].anchor for each in (result("fail"), later)}) == 1
