"""Our shrinkers beside Hypothesis's, on the suites' own strategies and on faults whose triggers are known.

Both start from the same failing values, and Hypothesis gets as many calls as our structured shrinkers may
take. A call is a round trip to a worker. Sizes count characters, or steps and tokens.
"""

import re
from statistics import mean

from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.search import drawing
from llm_conformance.suites.model import histories, requests
from llm_conformance.suites.shared.text.texts import texts

DRAWN, STARTS, SEED = 300, 10, "0"


def size(value):
    if isinstance(value, dict):
        return sum(map(size, value.values()))
    if isinstance(value, list):
        return sum(map(size, value))
    return 1


def chunk_past_the_window(steps):
    chunks = [len(value) for step, value in steps if step == "extend"]
    return any(chunk > 1 and sum(chunks[:index]) > WINDOW for index, chunk in enumerate(chunks))


def has_step(name):
    return lambda steps: any(step == name for step, _ in steps)


def inputs():
    """(name, source, its strategy, calls, measure, faults)"""
    text = texts(vocabulary_of(resolve("llama32")))
    triggers = [r"\r", r" [.,!?]", r"\d{3}", r"[a-z][A-Z]", r"[^\0-\uffff]"]
    yield "texts", text, text.strategy, 150, len, [re.compile(each).search for each in triggers]

    history = histories.histories(Effort.DEFAULT, 1, histories.LONGEST, ["trim", "fork", "save"])
    faults = [chunk_past_the_window, has_step("trim"), has_step("load")]
    yield "histories", history, history.strategy, histories.SHRINK_CALLS, size, faults

    choices = {"options": {"a": [1, 2], "b": [True]}, "sampling": {"c": [1.5]}}
    session = requests.sessions(choices, Effort.DEFAULT)[-1]
    faults = [
        lambda case: any(each.get("drop", 0) > case["generate"] for each in case["requests"]),
        lambda case: "a" in case["options"] and max(requests.prompt_lengths(case)) > WINDOW,
    ]
    yield "sessions", session, session.source.strategy, requests.SHRINK_CALLS, size, faults

    batch = requests.batches({"options": choices["options"]}, Effort.DEFAULT)[-1]
    faults = [
        lambda case: len(set(map(len, case["prompts"]))) > 1,
        lambda case: max(map(len, case["prompts"])) - min(map(len, case["prompts"])) > WINDOW,
    ]
    yield "batches", batch, batch.source.strategy, requests.SHRINK_CALLS, size, faults


def both(source, strategy, budget, value, fault):
    """What each shrinker ends with, and its calls."""
    ours, theirs = [], []

    def first_failing(candidates):
        ours.append(candidates)
        return next(filter(fault, candidates), None)

    def fails(candidate):
        theirs.append(candidate)
        return bool(fault(candidate))

    getattr(source, "ends", []).clear()  # which would carry one shrink over to the next
    small = source.shrink(value, first_failing, Options())
    other = drawing.shrink(strategy, DRAWN, SEED, value, fails, budget)
    return small, sum(map(bool, ours)), other, len(theirs)


def main():
    print(
        "| Inputs | Shrinks | Our size | Hypothesis's | Our calls | Hypothesis's |\n|---|---|---|---|---|---|"
    )
    for name, source, strategy, budget, measure, faults in inputs():
        drawn = drawing.draw(strategy, DRAWN, SEED)
        starts = [(value, fault) for fault in faults for value in list(filter(fault, drawn))[:STARTS]]
        ours, our_calls, theirs, their_calls = zip(
            *(both(source, strategy, budget, *start) for start in starts), strict=True
        )
        figures = [map(measure, ours), map(measure, theirs), our_calls, their_calls]
        print(f"| {name} | {len(starts)} | " + " | ".join(f"{mean(each):.1f}" for each in figures) + " |")


if __name__ == "__main__":
    main()
