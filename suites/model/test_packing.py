"""Samples that a trainer packs into one row must not affect each other."""

from functools import partial
from typing import Any

from hypothesis import strategies as st

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.twins.architectures import WINDOW
from llm_conformance.harness.api import Check, Failure, Generated, Given, Loaded, Pipeline, rule
from llm_conformance.suites.model.controls import cache_classes
from llm_conformance.suites.model.histories import token_chunks
from llm_conformance.suites.model.measure import logit_error, round_error_or_nan
from llm_conformance.suites.model.packing import each_alone, matches_or_is_refused, packed_or_refused
from llm_conformance.suites.model.ties import excuse_top_k_tie
from llm_conformance.suites.model.wording import describe_logit_error

SIMPLEST_PACK = token_chunks(3, 3)
PACKS = Generated(
    st.lists(st.integers(1, WINDOW + 4), min_size=2, max_size=4).map(lambda lengths: token_chunks(*lengths)),
    8,
    20,
)
# The keys are stored as the kinds of findings.
PROBLEM_BY_CAUSE = {
    "leaks": "They change if the sample before it is replaced, so the model sees that sample.",
    "wrong positions": "They do not depend on the sample before it, so its positions are probably wrong.",
    "first sample": "It is the first sample, so packing changes the computation as a whole.",
    "not finite": "",
}


@rule("packing.logits", {"packed": "chunks"})
def test_packing(twin: Loaded, model: Model, check: Check) -> None:
    """Each sample of a packed row gets the logits that it gets alone, or the call is refused."""
    if not (operations := twin.operations(Twin.packed)):
        raise Unsupported(f"{twin.runtime.name} has no API for packing samples into one row")
    cache = cache_classes(twin, model)[0]
    alone = Pipeline(cache.twin).then(each_alone, uncached=cache.twin.operation(Twin.uncached).function)
    options: Any = {
        "relation": partial(matches_or_is_refused, tolerance=cache.tolerance),
        "excuse": partial(excuse_top_k_tie, cache),
        "kind": partial(_cause, cache.tolerance),
        "show": lambda f: (
            {"error": cache.tolerance},
            {"cause": f.kind, "error": round_error_or_nan(max(_errors(f)))},
        ),
        "explain": _explain,
    }
    refusals = 0
    for operation in operations:
        packed = Pipeline(cache.twin).then(packed_or_refused, packed=operation.function)
        holds = check.that("packed", packed, alone, Given([SIMPLEST_PACK]), **options)
        if packed(SIMPLEST_PACK) == "refused":
            check.note(f"{operation.call} refuses a packed row of {model.name}.")
            refusals += 1
        elif holds:
            check.that("packed", packed, alone, PACKS, **options)
    if refusals == len(operations):  # otherwise a runtime whose packing is wholly broken would pass
        check.lacks("packed-rows")


def _errors(failure: Failure) -> list[float]:
    return list(map(logit_error, failure.actual, failure.expected))


def _cause(tolerance: float, failure: Failure) -> str:
    """An experiment: the first sample is replaced by other tokens."""
    errors = _errors(failure)
    if max(errors) == float("inf"):
        return "not finite"
    if errors[0] > tolerance:
        return "first sample"
    wrong = next(index for index, error in enumerate(errors) if error > tolerance)
    others = [[token ^ 1 for token in sample] for sample in failure.input[:wrong]]
    changed = failure.claim.pipeline([*others, *failure.input[wrong:]])
    depends = (
        isinstance(changed, Raised) or logit_error(changed[wrong], failure.actual[wrong]) > tolerance / 10
    )
    return "leaks" if depends else "wrong positions"


def _explain(failure: Failure) -> str:
    row = f"a packed row of samples with {', '.join(str(len(sample)) for sample in failure.input)} tokens"
    if failure.raised:
        return f"{failure.claim.pipeline.call} fails on {row}: {failure.raised}"
    size = describe_logit_error(failure.reported_values[1]["error"])
    return (
        f"In {row}, a sample gets other logits than alone ({size}). {PROBLEM_BY_CAUSE[failure.kind]}".rstrip()
    )
