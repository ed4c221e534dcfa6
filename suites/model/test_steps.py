"""What a runtime generates, step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, rule
from llm_conformance.suites.model import answers
from llm_conformance.suites.model.classes import capability
from llm_conformance.suites.model.controls import Cache, default_cache
from llm_conformance.suites.model.generation_controls import (
    OTHER_OPTION,
    called,
    ignored_options,
    show_no_effect,
)
from llm_conformance.suites.model.generations import generation, generations, only
from llm_conformance.suites.model.measure import TOLERANCE
from llm_conformance.suites.model.recompute import without_options
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.step_claims import claim_steps, has_option
from llm_conformance.suites.model.stepwise import beam_scores, same_scores, search_beams
from llm_conformance.suites.model.ties import excuse_tie


@rule("generate.steps", dict.fromkeys(["steps", "beams", "option applies"], "batch"))
def test_steps(twin: Loaded, model: Model, check: Check) -> None:
    """Every generated step matches an uncached pass over the same tokens. That holds for the token and for
    the probabilities that come with it: greedy, sampled, in beams, with chunked prefill, with a draft that
    errs, and on a cache that is quantized on the way.
    """
    cache = default_cache(twin, model, Twin.steps, "does not generate")
    if cache.blocks_generation(check):
        return
    for operation in cache.twin.operations(Twin.steps):
        _claim_all(check, operation, cache)


def _claim_all(check: Check, operation: Pipeline, cache: Cache) -> None:
    sources = generations(operation.traits["options"], check.effort)
    held = claim_steps(check, "steps", operation, cache, sources, _answers, _asked)

    def steps_hold(case: Case) -> bool:
        """An input whose single steps are wrong is reported as that, and not again under another claim."""
        return held or claim_steps(check, "steps", operation, cache, [only(case)], _answers, _asked)

    _claim_effects(check, operation, cache, steps_hold)
    _claim_beams(check, operation, cache, steps_hold)


def _answers(case: Case) -> list[list[Any]]:
    each = case["options"].get("num_return_sequences", case["options"].get("num_beams", 1))
    return [[prompt, case["generate"]] for prompt in case["prompts"] for _ in range(each)]


def _asked(case: Case) -> str:
    return (
        f"For {case['generate']} token(s) after {len(case['prompts'])} prompt(s) of {len(case['prompts'][0])}"
    )


def _claim_effects(
    check: Check, operation: Pipeline, cache: Cache, steps_hold: Callable[[Case], bool]
) -> None:
    """An option that is ignored would pass."""

    def excuse(options: Case, failure: Failure) -> NotJudged | None:
        """The ledger takes options out of an input, and a stored case may be about another."""
        return None if failure.input["options"] == options else OTHER_OPTION

    for name in operation.traits["effects"]:
        options = next(each for each in operation.traits["options"] if has_option(each, name))
        case = generation(1, 3, WINDOW - 3) | {"options": options}
        if not steps_hold(case):
            continue
        check.control(
            "option applies",
            operation,
            operation.after(without_options),
            case,
            capability=capability(name, "option"),
            relation=partial(answers.differ, tolerance=cache.tolerance),
            excuse=partial(excuse, options),
            kind=ignored_options,
            show=show_no_effect,
            explain=lambda failure: f"{called(failure)} does just what it does with no options.",
        )


def _claim_beams(check: Check, operation: Pipeline, cache: Cache, steps_hold: Callable[[Case], bool]) -> None:
    """Each beam may be right in itself, and yet not be one of the best."""
    for options in [each for each in operation.traits["options"] if list(each) == ["num_beams"]]:
        case = generation(2, 3, 4) | {"options": options}
        if cache.tolerance > TOLERANCE:
            check.skip(f"beam search is left out, since noise of e = {cache.tolerance:g} could reorder beams")
        elif steps_hold(case):
            check.that(
                "beams",
                operation.then(beam_scores),
                Pipeline(cache.twin).then(search_beams, oracle=cache.twin.operation(Twin.uncached).function),
                Given([case]),
                relation=partial(same_scores, tolerance=cache.tolerance),
                excuse=partial(excuse_tie, cache),
                explain=_explain_beams,
            )


def _explain_beams(failure: Failure) -> str:
    what = f"fails: {failure.raised}" if failure.raised else "ends with other beams than a plain beam search."
    return f"{_asked(failure.input)}, {called(failure)} {what}"
