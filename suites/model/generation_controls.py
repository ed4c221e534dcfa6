"""The controls of cache.reuse and pad.batch. Broken generation agrees with itself too."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.api import Check, Failure, NotJudged, Pipeline, a_result, returns
from llm_conformance.suites.model import answers, requests
from llm_conformance.suites.model.classes import capability
from llm_conformance.suites.model.controls import Cache, related
from llm_conformance.suites.model.recompute import last_reused, less_last_option, recompute_answer
from llm_conformance.suites.shared.relations import at_least

OTHER_OPTION = NotJudged("other-option", "the input is about another option than this control's")


def generates(operation: Pipeline, case: requests.Case, cache: Cache | None, check: Check) -> bool:
    """Whether one prompt, with nothing reused or padded, gets what uncached passes give.

    Without a `cache` that is known to be right, it only has to get an answer.
    """

    def explain(failure: Failure) -> str:
        what = f"fails: {failure.raised}" if failure.raised else "gives other logits than uncached passes."
        return f"On a single prompt, with nothing reused or padded, {called(failure)} {what}"

    if cache is None:
        return check.control("one prompt", operation, a_result, case, relation=returns, explain=explain)
    return check.control(
        "one prompt",
        operation,
        Pipeline(operation.loaded).then(
            recompute_answer, oracle=operation.loaded.operation(Twin.uncached).function
        ),
        case,
        relation=partial(answers.as_recomputed, tolerance=cache.tolerance),
        show=partial(answers.show_recomputed, tolerance=cache.tolerance),
        explain=explain,
    )


def has_oracle(operation: Pipeline, case: requests.Case, cache: Cache | None, check: Check) -> bool:
    """Generation that is wrong can still be held against itself. One that fails or is refused cannot."""
    with check.part():
        return generates(operation, case, cache, check) or not isinstance(operation(case), Raised)
    return False


def is_hit(operation: Pipeline, check: Check) -> bool:
    def explain(failure: Failure) -> str:
        what = f"fails: {failure.raised}" if failure.raised else "reuses nothing."
        return f"On a prompt that goes on from the last one and its completion, {called(failure)} {what}"

    return check.control(
        "hit",
        operation.then(last_reused),
        lambda _: 1,
        requests.continuation(),
        capability="prefix-reuse",
        relation=at_least,
        explain=explain,
    )


def accepted(operation: Pipeline, plainest: Callable[..., requests.Case], check: Check) -> dict[str, Any]:
    """The operation's options, less those that the runtime is known to refuse for this model."""
    options = {}
    for name, values in dict(operation.traits["options"]).items():
        with check.part(f"{operation.name} refuses {name} for this model"):
            operation(plainest(options={name: values[0]}))
            options[name] = values
    return options


def have_effects(operation: Pipeline, choices: requests.Choices, cache: Cache, check: Check) -> None:
    """An option that is ignored would pass, and its faults in the ledger would look mended."""

    def excuse(name: str, failure: Failure) -> NotJudged | None:
        """The ledger takes options out of an input, and a stored case may be about another."""
        last = list(failure.input["options"] | failure.input["sampling"])[-1:]
        return None if last == [name] else OTHER_OPTION

    def explain(name: str, failure: Failure) -> str:
        what = f"fails: {failure.raised}" if failure.raised else f"does just what it does without {name}."
        return f"On a single request, {called(failure)} {what}"

    for group, named in choices.items():
        for name in [each for each in named if each in operation.traits["effects"]]:
            # Other sampling options can send a request down another path.
            others = {key: values[0] for key, values in named.items() if key != name and group == "sampling"}
            for beside in [{}, others] if others else [{}]:
                check.control(
                    "option applies",
                    operation,
                    operation.after(less_last_option),
                    requests.repetitive(**{group: beside | {name: named[name][0]}}),
                    capability=capability(name, "option"),
                    relation=partial(answers.differ, tolerance=cache.tolerance),
                    kind=ignored_options,
                    show=show_no_effect,
                    excuse=partial(excuse, name),
                    explain=partial(explain, name),
                )


def blocks_batches(cache: Cache, lengths: list[int], check: Check) -> bool:
    """Whether a plain batch of these lengths is wrong, a fault that would come back in every case."""
    for operation in cache.twin.operations(Twin.batch)[:1]:
        case = requests.batch_of(lengths, 2)
        try:
            runs = operation(case), operation.using(alone=True)(case)
        except Unsupported:  # the caller's own claims meet this refusal, and record it
            return False
        relations = (answers.same_answers, answers.is_tie)
        if not any(related(partial(each, tolerance=cache.tolerance), *runs) for each in relations):
            check.blocked_by("pad.batch", f"a batch of {lengths} tokens is already wrong for this model")
            return True
    return False


def ignored_options(failure: Failure) -> str:
    """The kind of a failed control, so that each option which is ignored is a finding of its own."""
    return "ignores " + " with ".join(failure.input["options"] | failure.input.get("sampling", {}))


def show_no_effect(_: Failure) -> tuple[Any, Any]:
    """Not as two texts, which reports would compare character by character."""
    return {"logits or passes": "different"}, "the same"


def called(failure: Failure) -> str:
    options = failure.input["options"] | failure.input.get("sampling", {})
    named = ", ".join(f"{name}={value}" for name, value in options.items())
    return failure.claim.pipeline.call.partition(", then ")[0] + (f" with {named}" if named else "")
