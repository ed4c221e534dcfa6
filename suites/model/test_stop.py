"""Where a runtime's own generation ends each row."""

from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Tokenizer, Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Check, Failure, Loaded, Runtime, rule
from llm_conformance.suites.model import speeches
from llm_conformance.suites.model.controls import default_cache
from llm_conformance.suites.model.generation_controls import blocks_batches, called
from llm_conformance.suites.model.requests import Case


@rule("generate.stop", {"stop tokens": "speeches"})
def test_stop_tokens(twin: Loaded, model: Model, check: Check) -> None:
    """Generation ends each row at its first stop token, stop string or limit, and a row that has ended stays
    so while others go on.
    """
    cache = default_cache(twin, model, Twin.stops, "cannot be made to say given ids; see serve.stop")
    if cache.blocks_generation(check):
        return
    most_rows = 1 if blocks_batches(cache, [3, 3, 3], check) else 4
    for operation in cache.twin.operations(Twin.stops):
        check.that(
            "stop tokens",
            operation,
            partial(_endings, drops_stop=operation.traits["drops_stop"]),
            *speeches.speeches(operation.traits, check.effort, most_rows),
            relation=end_as,
            explain=partial(_explain, str),
        )


@rule("generate.stop", {"stop strings": "speeches"})
def test_stop_strings(runtime: Runtime, model: Model, check: Check) -> None:
    """A stop string may lie inside a token, span several, or be a character of several bytes."""
    if not (runtime.provides(Twin) and runtime.provides(Tokenizer)) or model.architecture:
        return
    for operation in runtime.open(model, Tokenizer).operations(Tokenizer.stop_strings):
        vocabulary = vocabulary_of(model)
        check.that(
            "stop strings",
            operation,
            partial(_endings, spell=vocabulary.spell),
            *speeches.with_stop_strings(vocabulary, operation.traits, check.effort),
            relation=end_as,
            explain=partial(_explain, lambda ids: repr([vocabulary.show(id) for id in ids])),  # noqa: B023
        )


def _endings(case: Case, drops_stop: bool = False, spell: Any = bytes) -> list[Case]:
    endings = [speeches.ending(row, case.get("stop_strings", ()), spell) for row in case["rows"]]
    return [
        {"tokens": said[: len(said) - (drops_stop and "stop" in reasons)], "finish_reason": reasons}
        for said, reasons in endings
    ]


def end_as(actual: list[Any], expected: list[Any]) -> bool:
    """Of two reasons to end that come with one token, either may be given."""
    return len(actual) == len(expected) and all(
        got["tokens"] == right["tokens"] and got.get("finish_reason") in [None, *right["finish_reason"]]
        for got, right in zip(actual, expected, strict=True)
    )


def _explain(spell: Any, failure: Failure) -> str:
    rows = failure.input["rows"]
    if failure.raised:
        return (
            f"On {len(rows)} row(s) that are made to say given ids, {called(failure)} fails: {failure.raised}"
        )
    pairs = list(zip(failure.actual, failure.expected, strict=False))
    at = next((at for at, (got, right) in enumerate(pairs) if not end_as([got], [right])), None)
    if at is None:
        return f"For {len(rows)} row(s), {called(failure)} returns {len(failure.actual)}."
    (got, right), row = pairs[at], rows[at]
    stops = failure.input.get("stop_strings") or row["stops"]
    reasons = [
        f" with finish_reason {each!r}" * ("finish_reason" in got)
        for each in (got.get("finish_reason"), right["finish_reason"][0])
    ]
    return (
        f"Row {at} of {len(rows)} is made to say {spell(row['says'])}, with the stops {stops} and a limit of "
        f"{row['limit']}. {called(failure)} returns {spell(got['tokens'])}{reasons[0]}, and should return "
        f"{spell(right['tokens'])}{reasons[1]}."
    )
