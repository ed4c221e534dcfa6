"""Checks each step of a runtime's generation loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, Source, rule
from llm_conformance.suites.model import outputs, passes
from llm_conformance.suites.model.cache_selection import capability_id
from llm_conformance.suites.model.controls import CacheUnderTest, default_cache
from llm_conformance.suites.model.generation_cases import (
    generation_sources,
    make_generation_case,
    single_generation_source,
    traced_case,
)
from llm_conformance.suites.model.generation_controls import (
    DIFFERENT_OPTION,
    explain_ignored_option,
    ignored_option_kind,
    report_no_effect,
)
from llm_conformance.suites.model.measure import FLOAT32_TOLERANCE
from llm_conformance.suites.model.recompute import count_sampled_tokens, generated_tokens, without_options
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.step_claims import (
    check_steps_match_uncached,
    has_option,
    with_uncached_logits,
)
from llm_conformance.suites.model.stepwise import beam_scores, beam_scores_match, search_beams
from llm_conformance.suites.model.ties import excuse_top_k_tie
from llm_conformance.suites.model.wording import describe_call, pluralize
from llm_conformance.suites.shared.relations import at_least


@rule(
    "generate.steps",
    dict.fromkeys(["steps", "beams", "option applies", "passes", "samples", "seeded"], "batch"),
)
def test_steps(twin: Loaded, model: Model, check: Check) -> None:
    """Every generated token and its reported probabilities match an uncached pass over the same tokens. This
    covers greedy decoding, sampling, beam search, chunked prefill, speculative decoding with rejected drafts,
    and a cache that is quantized during generation. Chunks and drafts are those that the options ask for.
    """
    cache = default_cache(twin, model, Twin.steps, "has no generation API to test")
    if cache.block_if_broken(check):
        return
    for operation in cache.twin.operations(Twin.steps):
        if not operation.traits["plain_only"]:
            _check_generation_call(check, operation, cache)
        elif cache.is_plain:
            _check_traced_call(check, operation, cache)


def _check_generation_call(check: Check, operation: Pipeline, cache: CacheUnderTest) -> None:
    def check_steps(sources: list[Source]) -> bool:
        return check_steps_match_uncached(
            check, "steps", operation, cache, sources, _expected_shapes, _describe_case
        )

    option_sets = cache.sample(operation.traits["options"])
    all_steps_match = check_steps(
        generation_sources(option_sets, check.effort, cache.examples(6), cache.is_plain)
    )

    def steps_match(case: Case) -> bool:
        """An input with wrong steps is reported under the claim "steps", and not again under another."""
        return all_steps_match or check_steps([single_generation_source(case)])

    _check_options_take_effect(check, operation, cache, steps_match)
    _check_beam_search(check, operation, cache, steps_match)
    if cache.is_plain:
        _check_sampling(check, operation, option_sets)


def _check_traced_call(check: Check, operation: Pipeline, cache: CacheUnderTest) -> None:
    option_sets = cache.sample(operation.traits["options"], few=3) or [{}]
    sources = [single_generation_source(traced_case(options)) for options in option_sets]
    if check_steps_match_uncached(
        check, "steps", operation, cache, sources, _expected_shapes, _describe_case
    ):
        check.that(
            "passes",
            with_uncached_logits(operation),
            lambda case: case["options"],
            *(sources if operation.traits["options"] else []),
            relation=passes.passes_are_right,
            show=lambda failure: ({"problems": []}, {"problems": _problems(failure)}),
            explain=_explain_wrong_passes,
        )


def _problems(failure: Failure) -> list[str]:
    return [problem for output in failure.actual for problem in passes.problems(output, failure.expected)]


def _explain_wrong_passes(failure: Failure) -> str:
    problem = f"fails: {str(failure.raised).rstrip('.')}" if failure.raised else _problems(failure)[0]
    return f"{describe_call(failure)} {problem}. {_describe_case(failure.input)}"


def _check_sampling(check: Check, operation: Pipeline, option_sets: list[Case]) -> None:
    """A greedy token is always within `top_k`, so the claim "steps" passes even if nothing is sampled."""

    def explain(problem: str, failure: Failure) -> str:
        outcome = f"fails: {str(failure.raised).rstrip('.')}" if failure.raised else problem
        return f"{describe_call(failure)} {outcome}. {_describe_case(failure.input)}"

    for options in option_sets:
        case = Given([make_generation_case(3, 2, WINDOW) | {"options": options}])
        if "rng" in options:
            check.that(
                "seeded",
                operation.then(generated_tokens),
                operation.then(generated_tokens),
                case,
                explain=partial(explain, "samples different tokens on two runs with the same seed"),
            )
        elif "top_k" in options and options.keys() <= {"top_k", "num_return_sequences"}:
            check.that(
                "samples",
                operation.then(count_sampled_tokens),
                lambda _: 1,
                case,
                relation=at_least,
                explain=partial(explain, "does not sample: it picks the most likely token at every step"),
            )


def _expected_shapes(case: Case) -> list[list[Any]]:
    per_prompt = case["options"].get("num_return_sequences", case["options"].get("num_beams", 1))
    return [[prompt, case["generate"], {}] for prompt in case["prompts"] for _ in range(per_prompt)]


def _describe_case(case: Case) -> str:
    prompts = case["prompts"]
    return (
        f"The request was for {pluralize(case['generate'], 'new token')} after "
        f"{pluralize(len(prompts), 'prompt')} of {pluralize(len(prompts[0]), 'token')}."
    )


def _check_options_take_effect(
    check: Check, operation: Pipeline, cache: CacheUnderTest, steps_match: Callable[[Case], bool]
) -> None:
    """Without this check, an ignored option would pass."""

    def excuse_different_option(options: Case, failure: Failure) -> NotJudged | None:
        """Ledger matching removes options from an input, and a stored case may be about another option."""
        return None if failure.input["options"] == options else DIFFERENT_OPTION

    for name in operation.traits["effects"]:
        options = next(
            option_set for option_set in operation.traits["options"] if has_option(option_set, name)
        )
        case = make_generation_case(1, 3, WINDOW - 3) | {"options": options}
        if not steps_match(case):
            continue
        check.control(
            "option applies",
            operation,
            operation.after(without_options),
            case,
            capability=capability_id(name, "option"),
            relation=partial(outputs.outputs_or_passes_differ, tolerance=cache.tolerance),
            excuse=partial(excuse_different_option, options),
            kind=ignored_option_kind,
            show=report_no_effect,
            explain=partial(explain_ignored_option, name),
        )


def _check_beam_search(
    check: Check, operation: Pipeline, cache: CacheUnderTest, steps_match: Callable[[Case], bool]
) -> None:
    """Each beam can have correct logits and still not be one of the best beams."""
    for options in operation.traits["options"]:
        if list(options) != ["num_beams"]:
            continue
        case = make_generation_case(2, 3, 4) | {"options": options}
        if cache.tolerance > FLOAT32_TOLERANCE:
            check.skip(
                "the choice of beams was not tested, because rounding noise (a logit error of up to "
                f"{cache.tolerance:g}) could reorder them"
            )
        elif steps_match(case):
            check.that(
                "beams",
                operation.then(beam_scores),
                Pipeline(cache.twin).then(search_beams, oracle=cache.twin.operation(Twin.uncached).function),
                Given([case]),
                relation=partial(beam_scores_match, tolerance=cache.tolerance),
                excuse=partial(excuse_top_k_tie, cache),
                explain=_explain_beam_mismatch,
            )


def _explain_beam_mismatch(failure: Failure) -> str:
    call, case = describe_call(failure), _describe_case(failure.input)
    if failure.raised:
        return f"{call} fails: {str(failure.raised).rstrip('.')}. {case}"
    actual, expected = (
        [round(float(score), 2) for score in run] for run in (failure.actual, failure.expected)
    )
    return (
        f"{call} returns different beams than a reference beam search over uncached passes. "
        f"Their scores are {actual}, and should be {expected}. {case}"
    )
