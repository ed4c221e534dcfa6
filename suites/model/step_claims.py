"""The claim that generation gives, step by step, what an uncached pass gives, and its wording."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, Pipeline, Source
from llm_conformance.suites.model.answers import shown_error
from llm_conformance.suites.model.controls import Cache
from llm_conformance.suites.model.generation_controls import called
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.stepwise import as_uncached, step_errors, steps_report, with_uncached
from llm_conformance.suites.model.ties import excuse_tie


def has_option(options: Case, name: str) -> bool:
    """A trait names an option alone, or with one value as in "cache=quantized"."""
    return name in options or name in (f"{key}={value}" for key, value in options.items())


def claim_steps(
    check: Check,
    label: str,
    operation: Pipeline,
    cache: Cache,
    sources: Iterable[Source],
    answers: Callable[[Case], list[list[Any]]],
    asked: Callable[[Case], str],
) -> bool:
    """`answers` gives the prompt and the length of each answer to a case, and `asked` words the case."""

    def expected(case: Case) -> Case:
        quantizes = operation.traits.get("quantizes", {})
        rounding = [error for name, error in quantizes.items() if has_option(case["options"], name)]
        tolerance = max([2 * cache.tolerance, *rounding])  # a log probability is a gap between logits
        return {
            "answers": answers(case),
            "options": case["options"],
            "quantized": bool(rounding),
            "tolerance": tolerance,
        }

    return check.that(
        label,
        operation.then(with_uncached, oracle=cache.twin.operation(Twin.uncached).function),
        expected,
        *sources,
        relation=as_uncached,
        show=_show,
        printed=steps_report,
        explain=partial(_explain, asked),
        excuse=partial(excuse_tie, cache),
    )


def _show(failure: Failure) -> tuple[Case, Case]:
    right, tolerance = failure.expected["answers"], failure.expected["tolerance"]
    if [each["prompt"] for each in failure.actual] != [prompt for prompt, _ in right]:
        return {"prompts": [prompt for prompt, _ in right]}, {
            "prompts": [each["prompt"] for each in failure.actual],
            "e": "NaN",
        }
    for index, (answer, (_, count)) in enumerate(zip(failure.actual, right, strict=True)):
        sizes = {key: len(answer[key]) for key in ("tokens", "logits", "logprobs") if key in answer}
        if set(sizes.values()) != {count}:
            return {"count": count}, {"answer": index, "counts": sizes, "e": "NaN"}
    errors = [step_errors(each, failure.expected["options"]) for each in failure.actual]
    index = next((at for at, each in enumerate(errors) if max(each) > tolerance), 0)
    step = next((at for at, e in enumerate(errors[index]) if e > tolerance), 0)
    answer, e = failure.actual[index], errors[index][step]
    shown = {"answer": index, "step": step, "tokens": answer["tokens"], "e": shown_error(e)}
    without_logprobs = [{k: v for k, v in each.items() if k != "logprobs"} for each in failure.actual]
    if as_uncached(without_logprobs, failure.expected):  # so nothing else is wrong
        shown["wrong_logprobs"] = sorted(
            {
                round(logprob, 3)
                for each, sizes in zip(failure.actual, errors, strict=True)
                for logprob, size in zip(each.get("logprobs", []), sizes, strict=False)
                if size > tolerance
            }
        )
    return {"likeliest": int(np.argmax(answer["uncached"][step])), "e": f"<= {tolerance:g}"}, shown


def _explain(asked: Callable[[Case], str], failure: Failure) -> str:
    expected, actual = failure.shown
    if failure.raised:
        what = f"fails: {failure.raised}"
    elif "prompts" in actual:
        what = f"answers {actual['prompts']}, and should answer {expected['prompts']}."
    elif "counts" in actual:
        got = " and ".join(f"{count} {name}" for name, count in actual["counts"].items())
        what = f"gives answer {actual['answer']} {got}, and should give {expected['count']}."
    else:
        what = (
            f"parts from an uncached pass over the same tokens at step {actual['step']} of answer "
            f"{actual['answer']} (e = {actual['e']}), in its token or in the probabilities that it reports."
        )
    return f"{asked(failure.input)}, {called(failure)} {what}"
