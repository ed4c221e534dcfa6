"""Inputs follow their seed, and every shrinker ends on a small input that still fails."""

import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SEEDED

from llm_conformance.harness.api import Effort, Generated, Sequences, cut
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.drawing import draw
from llm_conformance.suites.model import histories, requests

LISTS = st.lists(st.integers(0, 1000), max_size=8)
SEEDS = pytest.mark.parametrize("seed", range(5))


def first(fails):
    return lambda candidates: next(filter(fails, candidates), None)


def drawn(source, **options):
    return [value for batch in source.batches(Options(**options)) for value in batch]


def test_a_seed_gives_as_many_different_inputs_as_are_asked_for():
    values = drawn(Sequences(LISTS, 300))
    assert len(set(map(tuple, values))) == len(values) == 300
    assert values == drawn(Sequences(LISTS, 300)) != drawn(Sequences(LISTS, 300), seed=1)


def test_a_small_domain_is_drawn_whole_and_once():
    assert sorted(drawn(Generated(st.integers(5, 8), 50))) == [5, 6, 7, 8]


def test_literals_of_loaded_modules_change_no_input(tmp_path):
    (tmp_path / "literals.py").write_text(f"BUGS = {list(range(500, 700))}")
    code = """
import literals
from hypothesis.strategies import integers
from llm_conformance.harness.search.drawing import draw
print(draw(integers(0, 10**6), 200, "0"))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str(draw(st.integers(0, 10**6), 200, "0")), done.stderr


@SEEDED
@given(st.text(max_size=60), st.text(min_size=1, max_size=3), st.text(max_size=60))
def test_cut_leaves_only_the_trigger(before, trigger, after):
    assert cut(before + trigger + after, first(lambda text: trigger in text)) == trigger


@SEEDED
@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.data())
def test_after_cut_no_id_can_go(ids, data):
    least = data.draw(st.integers(0, sum(ids)))
    small = cut(ids, first(lambda each: sum(each) >= least))
    assert sum(small) >= least and all(sum(small) - id < least for id in small)


def test_cut_makes_the_characters_plain_that_do_not_matter():
    assert cut("Zé語\r§9", first(re.compile(r"\w\r.").search)) == "a\ra"


@SEEDS
def test_hypothesis_shrinks_what_it_drew(seed):
    source = Generated(LISTS, 30)
    fails = lambda values: any(value >= 500 for value in values)  # noqa: E731
    start = max(filter(fails, drawn(source, seed=seed)), key=len)
    assert source.shrink(start, first(fails), Options(seed=seed)) == [500]


def test_it_keeps_to_its_calls_and_leaves_alone_what_it_did_not_draw():
    source, asked = Generated(LISTS, 30, shrink_calls=5), []
    start = max(drawn(source), key=len)
    assert source.shrink(start, asked.append, Options()) == start and len(asked) == 5
    assert source.shrink([-1], asked.append, Options()) == [-1] and len(asked) == 5


@SEEDS
def test_a_history_shrinks_to_the_step_that_matters(seed):
    source = histories.histories(Effort.DEFAULT, 5, histories.LONGEST, ["trim", "fork", "save"])
    trims = lambda steps: any(step == "trim" for step, _ in steps)  # noqa: E731
    for start in filter(trims, drawn(source, seed=seed)):
        small = source.shrink(start, first(trims), Options())
        assert histories.plan_of(small) == [("extend", 1), ("trim", 1), ("extend", 1)]


@SEEDS
def test_a_batch_shrinks_to_the_rows_and_the_option_that_matter(seed):
    def fails(case):
        return "a" in case["options"] and len(set(map(len, case["prompts"]))) > 1

    for source in requests.batches({"options": {"a": [1, 2], "b": [True]}}, Effort.DEFAULT):
        for start in filter(fails, drawn(source, seed=seed)):
            small = source.shrink(start, first(fails), Options())
            assert (sorted(map(len, small["prompts"])), small["options"]) == ([1, 2], {"a": 1})
