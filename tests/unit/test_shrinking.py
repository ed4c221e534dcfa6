"""Inputs are determined by the seed, and every shrinker ends with a small input that still fails."""

import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SEEDED

from llm_conformance.harness.api import Effort, Generated, Sequences, cut
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.drawing import generate_examples
from llm_conformance.suites.model import histories, requests

LISTS = st.lists(st.integers(0, 1000), max_size=8)
SEEDS = pytest.mark.parametrize("seed", range(5))


def first_failing(fails):
    return lambda candidates: next(filter(fails, candidates), None)


def generated_inputs(source, **options):
    return [value for batch in source.input_batches(Options(**options)) for value in batch]


def test_a_seed_gives_the_requested_number_of_distinct_inputs():
    values = generated_inputs(Sequences(LISTS, 300))
    assert len(set(map(tuple, values))) == len(values) == 300
    assert (
        values == generated_inputs(Sequences(LISTS, 300)) != generated_inputs(Sequences(LISTS, 300), seed=1)
    )


def test_a_small_domain_is_generated_completely_without_repeats():
    assert sorted(generated_inputs(Generated(st.integers(5, 8), 50))) == [5, 6, 7, 8]


def test_literals_of_loaded_modules_change_no_input(tmp_path):
    (tmp_path / "literals.py").write_text(f"BUGS = {list(range(500, 700))}")
    code = """
import literals
from hypothesis.strategies import integers
from llm_conformance.harness.search.drawing import generate_examples
print(generate_examples(integers(0, 10**6), 200, "0"))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str(generate_examples(st.integers(0, 10**6), 200, "0")), done.stderr


@SEEDED
@given(st.text(max_size=60), st.text(min_size=1, max_size=3), st.text(max_size=60))
def test_cut_leaves_only_the_trigger(before, trigger, after):
    assert cut(before + trigger + after, first_failing(lambda text: trigger in text)) == trigger


@SEEDED
@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.data())
def test_after_cut_no_further_id_can_be_removed(ids, data):
    minimum = data.draw(st.integers(0, sum(ids)))
    small = cut(ids, first_failing(lambda candidate: sum(candidate) >= minimum))
    assert sum(small) >= minimum and all(sum(small) - id < minimum for id in small)


def test_cut_simplifies_the_characters_that_do_not_matter():
    assert cut("Zé語\r§9", first_failing(re.compile(r"\w\r.").search)) == "a\ra"


@SEEDS
def test_hypothesis_shrinks_a_generated_input(seed):
    source = Generated(LISTS, 30)
    fails = lambda values: any(value >= 500 for value in values)  # noqa: E731
    start = max(filter(fails, generated_inputs(source, seed=seed)), key=len)
    assert source.shrink(start, first_failing(fails), Options(seed=seed)) == [500]


def test_shrinking_respects_its_call_limit_and_skips_inputs_it_did_not_generate():
    source, calls = Generated(LISTS, 30, max_shrink_calls=5), []
    start = max(generated_inputs(source), key=len)
    assert source.shrink(start, calls.append, Options()) == start and len(calls) == 5
    assert source.shrink([-1], calls.append, Options()) == [-1] and len(calls) == 5


@SEEDS
def test_a_history_shrinks_to_the_step_that_matters(seed):
    source = histories.cache_history_cases(
        Effort.DEFAULT, 5, histories.MAX_CASE_TOKENS, ["trim", "fork", "save"]
    )
    trims = lambda steps: any(step == "trim" for step, _ in steps)  # noqa: E731
    for start in filter(trims, generated_inputs(source, seed=seed)):
        small = source.shrink(start, first_failing(trims), Options())
        assert histories.plan_from_history(small) == [("extend", 1), ("trim", 1), ("extend", 1)]


@SEEDS
def test_a_batch_shrinks_to_the_rows_and_the_option_that_matter(seed):
    def fails(case):
        return "a" in case["options"] and len(set(map(len, case["prompts"]))) > 1

    for source in requests.batch_sources({"options": {"a": [1, 2], "b": [True]}}, Effort.DEFAULT, 8):
        for start in filter(fails, generated_inputs(source, seed=seed)):
            small = source.shrink(start, first_failing(fails), Options())
            assert (sorted(map(len, small["prompts"])), small["options"]) == ([1, 2], {"a": 1})
