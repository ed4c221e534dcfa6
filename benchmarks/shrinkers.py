"""Compares our shrinkers with Hypothesis's, on the suites' own strategies and on simulated faults.

Both start from the same failing inputs, and Hypothesis gets the same call budget as our structured shrinkers.
A call is one round trip to a worker. Sizes count characters, or steps and tokens.
"""

import re
from statistics import mean

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.search import drawing
from llm_conformance.suites.model import histories, requests
from llm_conformance.suites.shared.text.texts import texts

EXAMPLE_COUNT, MAX_SHRINKS_PER_FAULT, SEED = 300, 10, "0"


def input_size(value):
    if isinstance(value, dict):
        return sum(map(input_size, value.values()))
    if isinstance(value, list):
        return sum(map(input_size, value))
    return 1


def has_chunk_past_window(steps):
    chunks = [len(value) for step, value in steps if step == "extend"]
    return any(chunk > 1 and sum(chunks[:index]) > WINDOW for index, chunk in enumerate(chunks))


def has_step(name):
    return lambda steps: any(step == name for step, _ in steps)


def input_kinds():
    """For each kind of input, yield (name, source, strategy, call budget, size function, faults)."""
    text = texts(vocabulary_of(resolve_model_argument("llama32")))
    triggers = [r"\r", r" [.,!?]", r"\d{3}", r"[a-z][A-Z]", r"[^\0-\uffff]"]
    yield "texts", text, text.strategy, 150, len, [re.compile(pattern).search for pattern in triggers]

    history = histories.cache_history_cases(
        Effort.DEFAULT, 1, histories.MAX_CASE_TOKENS, ["trim", "fork", "save"]
    )
    faults = [has_chunk_past_window, has_step("trim"), has_step("load")]
    yield "histories", history, history.strategy, histories.MAX_SHRINK_CALLS, input_size, faults

    choices = {"options": {"a": [1, 2], "b": [True]}, "sampling": {"c": [1.5]}}
    session = requests.session_sources(choices, Effort.DEFAULT)[-1]
    faults = [
        lambda case: any(request.get("drop", 0) > case["generate"] for request in case["requests"]),
        lambda case: "a" in case["options"] and max(requests.prompt_lengths(case)) > WINDOW,
    ]
    yield "sessions", session, session.source.strategy, requests.MAX_SHRINK_CALLS, input_size, faults

    batch = requests.batch_sources({"options": choices["options"]}, Effort.DEFAULT, 8)[-1]
    faults = [
        lambda case: len(set(map(len, case["prompts"]))) > 1,
        lambda case: max(map(len, case["prompts"])) - min(map(len, case["prompts"])) > WINDOW,
    ]
    yield "batches", batch, batch.source.strategy, requests.MAX_SHRINK_CALLS, input_size, faults


def shrink_with_both(source, strategy, budget, value, fault):
    """Return our shrinker's result and number of calls, followed by Hypothesis's."""
    our_calls, hypothesis_calls = [], []

    def first_failing(candidates):
        our_calls.append(candidates)
        return next(filter(fault, candidates), None)

    def fails(candidate):
        hypothesis_calls.append(candidate)
        return bool(fault(candidate))

    getattr(source, "shrink_results", []).clear()  # otherwise one shrink would influence the next
    our_result = source.shrink(value, first_failing, Options())
    hypothesis_result = drawing.shrink_example(strategy, EXAMPLE_COUNT, SEED, value, fails, budget)
    return our_result, len([batch for batch in our_calls if batch]), hypothesis_result, len(hypothesis_calls)


def main():
    print(
        "| Inputs | Shrinks | Our size | Hypothesis's | Our calls | Hypothesis's |\n|---|---|---|---|---|---|"
    )
    for name, source, strategy, budget, measure, faults in input_kinds():
        examples = drawing.generate_examples(strategy, EXAMPLE_COUNT, SEED)
        starts = [
            (value, fault)
            for fault in faults
            for value in list(filter(fault, examples))[:MAX_SHRINKS_PER_FAULT]
        ]
        ours, our_calls, theirs, their_calls = zip(
            *(shrink_with_both(source, strategy, budget, *start) for start in starts), strict=True
        )
        figures = [map(measure, ours), map(measure, theirs), our_calls, their_calls]
        print(f"| {name} | {len(starts)} | " + " | ".join(f"{mean(column):.1f}" for column in figures) + " |")


if __name__ == "__main__":
    main()
