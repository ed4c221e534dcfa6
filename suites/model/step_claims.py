"""The claim that every generated step matches an uncached pass, and the summary of its failures."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, Pipeline, Source
from llm_conformance.suites.model.controls import CacheUnderTest
from llm_conformance.suites.model.measure import round_error_or_nan
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.stepwise import (
    errors_by_output,
    expected_count,
    format_step_errors,
    step_errors,
    steps_match_uncached,
    with_uncached,
)
from llm_conformance.suites.model.ties import excuse_top_k_tie
from llm_conformance.suites.model.wording import describe_call, describe_logit_error, join_with_and, pluralize

OUTPUT_FIELD_NOUNS = {"tokens": "token", "logits": "logit row", "logprobs": "log probability value"}


def has_option(options: Case, name: str) -> bool:
    """`name` is an option's name, or a name with a value as in "cache=quantized"."""
    return name in options or name in (f"{key}={value}" for key, value in options.items())


@lru_cache(maxsize=1)  # claims that use the same pipeline object share its outputs
def with_uncached_logits(operation: Pipeline) -> Pipeline:
    return operation.then(with_uncached, oracle=operation.loaded.operation(Twin.uncached).function)


def check_steps_match_uncached(
    check: Check,
    label: str,
    operation: Pipeline,
    cache: CacheUnderTest,
    sources: Iterable[Source],
    expected_shapes: Callable[[Case], list[list[Any]]],
    describe_case: Callable[[Case], str],
) -> bool:
    """`expected_shapes` returns [prompt, token limit, own options] for each output.

    `describe_case` returns a sentence.
    """

    def expected(case: Case) -> Case:
        quantizing_options = operation.traits.get("quantizes", {})
        quantization_errors = [
            size for name, size in quantizing_options.items() if has_option(case["options"], name)
        ]
        # A log probability is a difference between logits, so it has twice their noise.
        tolerance = max([2 * cache.tolerance, *quantization_errors])
        shapes = expected_shapes(case)
        return {
            "answers": [[prompt, limit] for prompt, limit, _ in shapes],
            "options": [case["options"] | own for _, _, own in shapes],
            "quantized": bool(quantization_errors),
            "tolerance": tolerance,
        }

    return check.that(
        label,
        with_uncached_logits(operation),
        expected,
        *sources,
        relation=steps_match_uncached,
        show=_report_step_mismatch,
        printed=format_step_errors,
        explain=partial(_explain_step_mismatch, describe_case),
        excuse=partial(excuse_top_k_tie, cache),
    )


def _report_step_mismatch(failure: Failure) -> tuple[Case, Case]:
    """In the stored values, `answer` is the index of the first wrong output and `e` is its logit error."""
    shapes, tolerance = failure.expected["answers"], failure.expected["tolerance"]
    prompts, expected_prompts = [output["prompt"] for output in failure.actual], [ids for ids, _ in shapes]
    if prompts != expected_prompts:
        return {"prompts": expected_prompts}, {"prompts": prompts, "e": "NaN"}
    for index, (output, (_, limit)) in enumerate(zip(failure.actual, shapes, strict=True)):
        count = expected_count(output, limit, failure.expected["options"][index])
        counts = {key: len(output[key]) for key in OUTPUT_FIELD_NOUNS if key in output}
        if set(counts.values()) != {count}:
            return {"count": count}, {"answer": index, "counts": counts, "e": "NaN"}
    errors = errors_by_output(failure.actual, failure.expected)
    index = next((index for index, sizes in enumerate(errors) if max(sizes) > tolerance), 0)
    step = next((step for step, size in enumerate(errors[index]) if size > tolerance), 0)
    wrong = failure.actual[index]
    size = round_error_or_nan(errors[index][step])
    actual = {"answer": index, "step": step, "tokens": wrong["tokens"], "e": size}
    without_logprobs = [{k: v for k, v in output.items() if k != "logprobs"} for output in failure.actual]
    if steps_match_uncached(without_logprobs, failure.expected):  # only the logprobs are wrong
        actual["wrong_logprobs"] = sorted(
            {
                round(logprob, 3)
                for output, sizes in zip(failure.actual, errors, strict=True)
                for logprob, size in zip(output.get("logprobs", []), sizes, strict=False)
                if size > tolerance
            }
        )
    return {"likeliest": int(np.argmax(wrong["uncached"][step])), "e": f"<= {tolerance:g}"}, actual


def _explain_step_mismatch(describe_case: Callable[[Case], str], failure: Failure) -> str:
    call, case = describe_call(failure), describe_case(failure.input)
    expected, actual = failure.reported_values
    if failure.raised:
        return f"{call} fails: {str(failure.raised).rstrip('.')}. {case}"
    if "prompts" in actual:
        return (
            f"{call} returns outputs for the prompts {actual['prompts']}, not {expected['prompts']}. {case}"
        )
    if "counts" in actual:
        counts = [pluralize(count, OUTPUT_FIELD_NOUNS[key]) for key, count in actual["counts"].items()]
        return (
            f"{call} returns {join_with_and(counts)} for a request that should generate "
            f"{pluralize(expected['count'], 'token')}. {case}"
        )
    step = actual["step"]
    where = f"generation step {step}"
    if len(failure.actual) > 1:
        where += f" of output {actual['answer']}"
    return (
        f"{call} {_describe_wrong_step(failure)} than an uncached forward pass over the same tokens "
        f"({describe_logit_error(actual['e'])}). The first difference is at {where}. {case}"
    )


def _describe_wrong_step(failure: Failure) -> str:
    """Finds which part of the output is wrong, by measuring the step again with parts of it left out."""
    actual = failure.reported_values[1]
    output = failure.actual[actual["answer"]]

    def is_wrong(*keys: str) -> bool:
        reduced = {
            key: output[key]
            for key in ("prompt", "tokens", "uncached", "barred", "renormalized", *keys)
            if key in output
        }
        errors = step_errors({"logits": []} | reduced, failure.expected["options"][actual["answer"]])
        return errors[actual["step"]] > failure.expected["tolerance"]

    if is_wrong():
        is_ranked = "rank" in failure.expected["options"][actual["answer"]]
        return "picks a different token" if is_ranked else "picks a less likely token"
    if is_wrong("logits"):
        return "gives different logits"
    if is_wrong("logprobs"):
        return "reports different log probabilities"
    return "reports a different beam score"
