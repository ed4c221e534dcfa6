"""The claim that beam search ends, ranks and returns its beams as its options say.

Seeded random log probabilities over a few ids replace the model's, so that beams often end early and the
reference search needs no forward pass.
"""

import math
import random
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, Generated, Sweep
from llm_conformance.suites.model.controls import CacheUnderTest
from llm_conformance.suites.model.histories import ORDINARY_IDS
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.wording import describe_call, pluralize

SCORED_IDS = [10, 11, 12, 13, 14, 15]


def check_beam_endings(check: Check, cache: CacheUnderTest) -> None:
    for operation in cache.twin.operations(Twin.beams):
        option_sets = cache.sample(operation.traits["options"])
        fixed = [make_case(list(ORDINARY_IDS[:6]), 6, 2, options) for options in option_sets]
        starts = st.lists(st.sampled_from(ORDINARY_IDS), min_size=1, max_size=3)
        cases = st.builds(
            make_case, starts, st.integers(1, 8), st.integers(1, 2), st.sampled_from(option_sets)
        )
        check.that(
            "beam endings",
            operation.using(score=random_logprobs),
            expected_beams,
            Generated(cases, 2),
            Sweep(fixed.copy),
            relation=beams_match,
            explain=_explain,
        )


def make_case(starts: list[int], limit: int, stop_count: int, options: Case) -> Case:
    prompts = [[start, ORDINARY_IDS[-1]] for start in starts]
    return {"prompts": prompts, "generate": limit, "stops": SCORED_IDS[:stop_count], "options": options}


def random_logprobs(ids: list[int]) -> dict[int, float]:
    generator = random.Random(str(ids))
    weights = {id: 0.01 + generator.random() ** 3 for id in SCORED_IDS}
    return {id: math.log(weight / sum(weights.values())) for id, weight in weights.items()}


def expected_beams(case: Case) -> list[Case]:
    count = case["options"].get("num_return_sequences", 1)
    return [beam for prompt in case["prompts"] for beam in _search(prompt, case)[:count]]


def _search(prompt: list[int], case: Case) -> list[Case]:
    """The finished beams, best first. A beam can finish only if it is among the best of its step."""
    options, limit = case["options"], case["generate"]
    width, penalty = options.get("num_beams", 1), options.get("length_penalty", 1)
    running, finished = [(0.0, list[int]())], list[Case]()
    for length in range(1, limit + 1):
        longer = [
            (total + logprob, [*tokens, id])
            for total, tokens in running
            for id, logprob in random_logprobs(prompt + tokens).items()
        ]
        longer.sort(reverse=True)
        finished += [
            {"tokens": tokens, "score": total / length**penalty, "logprob": total}
            for total, tokens in longer[:width]
            if tokens[-1] in case["stops"] or length == limit
        ]
        finished = sorted(finished, key=lambda beam: -beam["score"])[:width]
        running = [beam for beam in longer if beam[1][-1] not in case["stops"]][:width]
        best_length = limit if options.get("early_stopping") == "never" and penalty > 0 else length
        if len(finished) == width and (
            options.get("early_stopping") is True
            or running[0][0] / best_length**penalty <= finished[-1]["score"]
        ):
            break
    return finished


def beams_match(actual: list[Any], expected: list[Any]) -> bool:
    return len(actual) == len(expected) and all(
        beam["tokens"] == right["tokens"]
        and all(abs(beam[key] - right[key]) < 1e-4 for key in ("score", "logprob"))
        for beam, right in zip(actual, expected, strict=True)
    )


def _explain(failure: Failure) -> str:
    call, case = describe_call(failure), failure.input
    setting = f"The stop tokens were {case['stops']}, and the limit {pluralize(case['generate'], 'token')}."
    if failure.raised:
        return f"{call} fails: {str(failure.raised).rstrip('.')}. {setting}"

    def describe(beam: Case) -> str:
        return f"{beam['tokens']} with score {beam['score']:.4f} and log probability {beam['logprob']:.4f}"

    for index, (beam, right) in enumerate(zip(failure.actual, failure.expected, strict=False)):
        if not beams_match([beam], [right]):
            return f"{call} returns {describe(beam)} as beam {index}, instead of {describe(right)}. {setting}"
    return f"{call} returns {pluralize(len(failure.actual), 'beam')}, not {len(failure.expected)}. {setting}"
