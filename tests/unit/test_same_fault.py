"""When a finding is no worse than an earlier one."""

import pytest
from report_support import finding, result

from llm_conformance.reports.faults import is_new_since_earlier_run
from llm_conformance.reports.results import Outcomes


def wrong_logits(*sizes, held=(), way="cached(cache=default)"):
    failing = dict(zip("abc", sizes, strict=False))
    found = finding(input=[[8], [45]], actual={"error": 0.1}, kind="differs", ways=[way], failing=failing)
    return result("fail", findings=[found], held_inputs=list(held), outcomes=Outcomes())


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (wrong_logits(0.1, 0.3), wrong_logits(0.1, 0.3), False),
        (wrong_logits(0.1, 0.3), wrong_logits(0.05), False),
        (wrong_logits(0.1, 0.3), wrong_logits(0.1, 0.3, 0.9), False),  # another seed's input
        (wrong_logits(0.1, 0.3), wrong_logits(0.1, 0.3, 4.0), True),
        (wrong_logits(0.1, 3.0), wrong_logits(2.0, 3.0), True),
        (wrong_logits(0.1), wrong_logits("inf"), True),
        (wrong_logits("inf"), wrong_logits("inf"), False),
        (wrong_logits(0.1, held="b"), wrong_logits(0.1, 0.1), True),
        (wrong_logits(0.1), wrong_logits(0.1, way="cached(cache=static)"), True),
        (wrong_logits(), wrong_logits(0.2), False),  # earlier releases stored the size of one input
        (wrong_logits(), wrong_logits(4.0), True),
    ],
)
def test_wrong_logits_are_new_if_they_grow_or_spread(old, new, expected):
    assert is_new_since_earlier_run(new, new.findings[0], [old]) == expected


@pytest.mark.parametrize("stored", [[], ['"rope_theta" is wrong']])
@pytest.mark.parametrize(("value", "expected"), [(20000.0, False), (30000.0, True)])
def test_an_earlier_release_accepts_the_setting_that_it_stored(stored, value, expected):
    case = {"input": "rope_theta", "expected": 10000.0}
    old = result("fail", runtime="files", findings=[finding(**case, actual=20000.0, marks=stored)])
    found = finding(**case, actual=value, marks=[f'"rope_theta" is {value}'])
    assert (
        is_new_since_earlier_run(result("fail", runtime="files", outcomes=Outcomes()), found, [old])
        == expected
    )
