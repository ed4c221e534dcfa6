"""No comparison of logits or generated tokens accepts an empty or truncated output."""

from functools import partial

import numpy as np
import pytest

from llm_conformance.suites.model import measure, outputs, stepwise

ROWS = np.random.default_rng(0).standard_normal((3, 128))
TOKENS = ROWS.argmax(axis=1).tolist()
OUTPUT = {"prompt": [8, 45], "tokens": TOKENS, "logits": ROWS}
STEPS = OUTPUT | {"uncached": ROWS, "logprobs": [stepwise.log_softmax(row).max() for row in ROWS]}
EXPECTED_STEPS = {"answers": [[[8, 45], 3]], "options": [{}], "quantized": False, "tolerance": 1e-3}
FORWARD = {"tokens": [], "logits": ROWS}


def with_tolerance(relation):
    return partial(relation, tolerance=1e-3)


def truncated_outputs(output, *keys):
    """Copies of the output in which one or all of these lists are empty, or lack their last item."""
    groups = [[key] for key in keys] + [keys]
    return [[output | {key: output[key][:end] for key in group}] for group in groups for end in (0, -1)]


# Each value: the comparison, a complete output, the expected value, and truncated outputs.
CASES = {
    "logits_match": (
        with_tolerance(measure.logits_match),
        [ROWS, ROWS],
        [ROWS, ROWS],
        [[ROWS], [ROWS, ROWS[:1]], [ROWS, ROWS[:0]]],
    ),
    "median_row_matches": (
        with_tolerance(measure.median_row_matches),
        [ROWS],
        [ROWS],
        [[ROWS[:1]], [ROWS[:0]]],
    ),
    "outputs_match": (
        with_tolerance(outputs.outputs_match),
        [OUTPUT],
        [OUTPUT],
        truncated_outputs(OUTPUT, "tokens", "logits"),
    ),
    "outputs_match, on a forward pass": (
        with_tolerance(outputs.outputs_match),
        [FORWARD],
        [FORWARD],
        [*truncated_outputs(FORWARD, "logits"), [FORWARD | {"logits": ROWS[:, :0]}]],
    ),
    "matches_uncached_greedy": (
        with_tolerance(outputs.matches_uncached_greedy),
        [OUTPUT],
        OUTPUT,
        truncated_outputs(OUTPUT, "tokens", "logits"),
    ),
    "next_token_logits_match": (
        with_tolerance(outputs.next_token_logits_match),
        ROWS,
        ROWS,
        [ROWS[:, :-1], ROWS[:, :0]],
    ),
    "steps_match_uncached": (
        stepwise.steps_match_uncached,
        [STEPS],
        EXPECTED_STEPS,
        truncated_outputs(STEPS, "tokens", "logits", "logprobs"),
    ),
    "beam_scores_match": (with_tolerance(stepwise.beam_scores_match), [-1.0, -2.0], [-1.0, -2.0], [[-1.0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_truncated_output_does_not_match(name):
    relation, complete, expected, truncated = CASES[name]
    assert relation(complete, expected)
    assert [index for index, output in enumerate([[], *truncated]) if relation(output, expected)] == []


@pytest.mark.parametrize("empty", [[], [{"tokens": [], "logits": []}]])
def test_two_empty_runs_do_not_match(empty):
    assert not outputs.outputs_match(empty, empty, 1e-3)
    assert not outputs.diverges_only_at_ties(empty, empty, 1e-3)


def test_a_truncated_output_is_not_a_tie():
    assert not any(
        outputs.diverges_only_at_ties(run, [OUTPUT], 1e-3)
        for run in truncated_outputs(OUTPUT, "tokens", "logits")
    )


def test_only_a_tied_token_counts_as_a_tie():
    row = np.concatenate([[5.0, 5.0], ROWS[0, 2:]])
    first, second, third = ([{"tokens": [id], "logits": [row]}] for id in range(3))
    assert (
        outputs.diverges_only_at_ties(second, first, 1e-3),
        outputs.diverges_only_at_ties(third, first, 1e-3),
    ) == (True, False)
