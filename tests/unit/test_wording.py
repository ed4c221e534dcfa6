"""Findings say where values part, and one fault is told once."""

from report_support import finding, result

from llm_conformance.reports.causes import causes
from llm_conformance.reports.parting import parting, spelled
from llm_conformance.reports.results import Status


def failing(property="p", model="m", runtime="r", **fields):
    return result("fail", model=model, runtime=runtime, property=property, findings=[finding(**fields)])


def test_long_id_lists_part_at_a_token_that_is_spelled_out():
    right, pieces = list(range(40)), {str(id): f"<{id}>" for id in range(99)}
    said = parting(right, [*right[:30], 77, *right[31:]], pieces)
    assert "token 30" in said and '[77] ("<77>") stands where [30] ("<30>") belongs' in said
    assert spelled([1, 100], pieces) == "[1, 100]"


def test_long_texts_part_at_a_character_and_short_ones_speak_for_themselves():
    assert 'character 200, after "aaaaaaaaaaaa": nothing stands where "!"' in parting(
        "a" * 200 + "!", "a" * 200, {}
    )
    assert parting("a!", "a", {}) == ""


def test_one_change_is_one_cause_across_properties_and_models():
    [cause] = causes(
        [
            failing("roundtrip.text", input="a long . text", expected="a long . text", actual="a long. text"),
            failing("agreement.decode", "other", input=[662], expected=" .", actual="."),
        ]
    )
    assert cause.properties == ["agreement.decode", "roundtrip.text"] and cause.models == ["other", "m"]


def test_other_changes_and_other_runtimes_are_other_causes():
    results = [failing(), failing(runtime="s"), failing(input="a\tb", expected="a\tb")]
    assert len(causes(results)) == 3


def test_new_faults_come_first_and_known_ones_group_by_entry():
    known = finding(Status.KNOWN, known={"id": "listed", "reason": "It is listed."})
    results = [*(result("known", property=each, findings=[known]) for each in "ab"), failing()]
    assert [(each.finding.status, len(each.sightings)) for each in causes(results)] == [
        ("fail", 1),
        ("known", 2),
    ]


def test_a_link_outlasts_the_seed_and_the_version():
    later = result("fail", version="2", findings=[finding(input="c d", expected="c d", actual="cd")])
    assert len({causes([each])[0].sightings[0].anchor for each in (result("fail"), later)}) == 1
