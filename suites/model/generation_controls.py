"""Sanity checks for the properties that compare two generation runs.

Broken generation can agree with itself, so these checks compare it with something independent first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import (
    Check,
    Failure,
    NotJudged,
    Pipeline,
    expect_any_result,
    returns_without_raising,
)
from llm_conformance.suites.model import outputs, requests
from llm_conformance.suites.model.cache_selection import capability_id
from llm_conformance.suites.model.controls import CacheUnderTest, relation_holds
from llm_conformance.suites.model.recompute import last_reused_count, recompute_answer, without_last_option
from llm_conformance.suites.model.wording import (
    all_options,
    describe_call,
    describe_logit_error,
    join_with_and,
)
from llm_conformance.suites.shared.relations import at_least

DIFFERENT_OPTION = NotJudged("other-option", "the input does not use the generation option being checked")


def check_single_prompt(
    operation: Pipeline, case: requests.Case, cache: CacheUnderTest | None, check: Check
) -> bool:
    """Checks that generation for one prompt, with no cache reuse or padding, matches uncached passes.

    If no `cache` is known to be correct, generation only has to return without an error.
    """

    def explain(failure: Failure) -> str:
        call = describe_call(failure)
        if failure.raised:
            return f"{call} fails on a single prompt, with no cache reuse or padding: {failure.raised}"
        return (
            f"{call} gives different logits than uncached forward passes on a single prompt, with no cache "
            f"reuse or padding ({describe_logit_error(failure.reported_values[1]['e'])})."
        )

    if cache is None:
        return check.control(
            "one prompt",
            operation,
            expect_any_result,
            case,
            relation=returns_without_raising,
            explain=explain,
        )
    return check.control(
        "one prompt",
        operation,
        Pipeline(operation.loaded).then(
            recompute_answer, oracle=operation.loaded.operation(Twin.uncached).function
        ),
        case,
        relation=partial(outputs.matches_uncached_greedy, tolerance=cache.tolerance),
        show=partial(outputs.report_uncached_mismatch, tolerance=cache.tolerance),
        explain=explain,
    )


def check_usable_as_reference(
    operation: Pipeline, case: requests.Case, cache: CacheUnderTest | None, check: Check
) -> bool:
    """Wrong generation can still be compared with itself. Generation that fails or is refused cannot."""
    with check.part():
        return check_single_prompt(operation, case, cache, check) or not isinstance(operation(case), Raised)
    return False


def check_prefix_is_reused(operation: Pipeline, check: Check) -> bool:
    def explain(failure: Failure) -> str:
        when = "when a prompt extends the previous prompt and its completion"
        if failure.raised:
            return f"{describe_call(failure)} fails {when}: {failure.raised}"
        return f"{describe_call(failure)} reuses no cached tokens {when}."

    return check.control(
        "hit",
        operation.then(last_reused_count),
        lambda _: 1,
        requests.continuation_session(WINDOW + 4 if check.is_declared_gap("short-prompt-reuse") else 4),
        capability="prefix-reuse",
        relation=at_least,
        explain=explain,
    )


def accepted_options(
    operation: Pipeline, make_simplest_case: Callable[..., requests.Case], check: Check
) -> dict[str, Any]:
    """The operation's options, except those that the runtime is known to refuse for this model."""
    options = {}
    for name, values in dict(operation.traits["options"]).items():
        with check.part(f"{operation.name} refuses the option {name} for this model"):
            operation(make_simplest_case(options={name: values[0]}))
            options[name] = values
    return options


def check_options_take_effect(
    operation: Pipeline, option_values: requests.OptionValues, cache: CacheUnderTest, check: Check
) -> None:
    """Without this check, an ignored option would pass, and its faults in the ledger would look fixed."""

    def excuse_different_option(name: str, failure: Failure) -> NotJudged | None:
        """Ledger matching removes options from an input, and a stored case may be about another option."""
        return None if list(all_options(failure.input))[-1:] == [name] else DIFFERENT_OPTION

    for group, options in option_values.items():
        for name, values in options.items():
            if name not in operation.traits["effects"]:
                continue
            combinations = [{name: values[0]}]
            if group == "sampling" and len(options) > 1:  # other sampling options can change the code path
                others = {other: options[other][0] for other in options if other != name}
                combinations.append(others | {name: values[0]})
            for combination in combinations:
                check.control(
                    "option applies",
                    operation,
                    operation.after(without_last_option),
                    requests.repeated_token_session(**{group: combination}),
                    capability=capability_id(name, "option"),
                    relation=partial(outputs.outputs_or_passes_differ, tolerance=cache.tolerance),
                    kind=ignored_option_kind,
                    show=report_no_effect,
                    excuse=partial(excuse_different_option, name),
                    explain=partial(explain_ignored_option, name),
                )


def block_if_batching_broken(cache: CacheUnderTest, lengths: list[int], check: Check) -> bool:
    """Whether a simple batch of these lengths is wrong, in which case the property is recorded as blocked.

    That fault would otherwise be reported again in every case.
    """
    for operation in cache.twin.operations(Twin.batch)[:1]:
        case = requests.make_batch(lengths, 2)
        try:
            runs = operation(case), operation.using(alone=True)(case)
        except Unsupported:  # the caller's own claims will get the same refusal and record it
            return False
        relations = (outputs.outputs_match, outputs.diverges_only_at_ties)
        if not any(relation_holds(partial(match, tolerance=cache.tolerance), *runs) for match in relations):
            prompts = f"prompts of {join_with_and(lengths)} tokens"
            check.blocked_by("pad.batch", f"batched generation is already wrong for this model, on {prompts}")
            return True
    return False


def ignored_option_kind(failure: Failure) -> str:
    """The failure's kind names the options, so that each ignored option is a separate finding."""
    return "ignores " + " with ".join(all_options(failure.input))


def report_no_effect(_: Failure) -> tuple[Any, Any]:
    """The expected value is a dict, because reports would compare two strings character by character."""
    return {"logits or passes": "different"}, "the same"


def explain_ignored_option(name: str, failure: Failure) -> str:
    if failure.raised:
        return f"{describe_call(failure)} fails on a single request: {failure.raised}"
    return (
        f"{describe_call(failure)} silently ignores {name}. "
        "The logits and the forward passes are the same with and without it."
    )
