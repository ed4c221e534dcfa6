import json
import math

import pytest

from llm_conformance.suites.serve.dice import FALSE_ALARM_PROBABILITY, binomial_range
from llm_conformance.suites.tools.variations import VARIATIONS, vary

CALL = {"name": "f", "arguments": {"count": 12, "word": "é/a"}}
TEXT = f"<tool_call>\n{json.dumps(CALL, ensure_ascii=False)}\n</tool_call>"


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_variation_changes_the_text_of_a_call_but_not_its_meaning(variation):
    varied = vary(TEXT, variation)
    assert varied != TEXT
    assert json.loads(varied.removeprefix("<tool_call>").removesuffix("</tool_call>")) == CALL


@pytest.mark.parametrize("probability", [0.027, 0.314, 0.75, 1])
def test_a_count_falls_outside_its_range_only_by_the_stated_chance(probability):
    low, high = binomial_range(112, probability)
    masses = [math.comb(112, k) * probability**k * (1 - probability) ** (112 - k) for k in range(113)]
    assert max(sum(masses[:low]), sum(masses[high + 1 :])) <= FALSE_ALARM_PROBABILITY < sum(masses[high:])
