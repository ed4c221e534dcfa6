"""No relation of the numerical properties holds of an output that is empty or cut short."""

from functools import partial

import numpy as np
import pytest

from llm_conformance.suites.model import answers, measure, stepwise

ROWS = np.random.default_rng(0).standard_normal((3, 128))
TOKENS = ROWS.argmax(axis=1).tolist()
ANSWER = {"prompt": [8, 45], "tokens": TOKENS, "logits": ROWS}
STEPS = ANSWER | {"uncached": ROWS, "logprobs": [stepwise.log_softmax(row).max() for row in ROWS]}
WANTED = {"answers": [[[8, 45], 3]], "options": {}, "quantized": False, "tolerance": 1e-3}
FORWARD = {"tokens": [], "logits": ROWS}


def within(relation):
    return partial(relation, tolerance=1e-3)


def cut(answer, *keys):
    """The answer without its last step, and with none, in each of these lists and in all of them."""
    groups = [[key] for key in keys] + [keys]
    return [[answer | {key: answer[key][:end] for key in group}] for group in groups for end in (0, -1)]


# The relation, an output of which it holds, what is expected, and shorter outputs.
CASES = {
    "agree": (
        within(measure.agree),
        [ROWS, ROWS],
        [ROWS, ROWS],
        [[ROWS], [ROWS, ROWS[:1]], [ROWS, ROWS[:0]]],
    ),
    "near": (within(measure.near), [ROWS], [ROWS], [[ROWS[:1]], [ROWS[:0]]]),
    "same_answers": (within(answers.same_answers), [ANSWER], [ANSWER], cut(ANSWER, "tokens", "logits")),
    "same_answers, of a forward pass": (
        within(answers.same_answers),
        [FORWARD],
        [FORWARD],
        [*cut(FORWARD, "logits"), [FORWARD | {"logits": ROWS[:, :0]}]],
    ),
    "as_recomputed": (within(answers.as_recomputed), [ANSWER], ANSWER, cut(ANSWER, "tokens", "logits")),
    "same_next_token": (within(answers.same_next_token), ROWS, ROWS, [ROWS[:, :-1], ROWS[:, :0]]),
    "as_uncached": (stepwise.as_uncached, [STEPS], WANTED, cut(STEPS, "tokens", "logits", "logprobs")),
    "same_scores": (within(stepwise.same_scores), [-1.0, -2.0], [-1.0, -2.0], [[-1.0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_short_output_does_not_hold(name):
    relation, whole, expected, shorter = CASES[name]
    assert relation(whole, expected)
    assert [at for at, output in enumerate([[], *shorter]) if relation(output, expected)] == []


@pytest.mark.parametrize("nothing", [[], [{"tokens": [], "logits": []}]])
def test_two_runs_that_both_return_nothing_do_not_agree(nothing):
    assert not answers.same_answers(nothing, nothing, 1e-3)
    assert not answers.is_tie(nothing, nothing, 1e-3)


def test_a_short_answer_is_no_tie():
    assert not any(answers.is_tie(run, [ANSWER], 1e-3) for run in cut(ANSWER, "tokens", "logits"))


def test_a_tie_excuses_only_the_tokens_that_tie():
    row = np.concatenate([[5.0, 5.0], ROWS[0, 2:]])
    first, second, third = ([{"tokens": [id], "logits": [row]}] for id in range(3))
    assert (answers.is_tie(second, first, 1e-3), answers.is_tie(third, first, 1e-3)) == (True, False)
