"""Checks where a runtime's generation stops each row."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Tokenizer, Twin
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Check, Failure, Loaded, Runtime, rule
from llm_conformance.suites.model import stop_cases
from llm_conformance.suites.model.beam_endings import check_beam_endings
from llm_conformance.suites.model.controls import default_cache
from llm_conformance.suites.model.generation_controls import block_if_batching_broken
from llm_conformance.suites.model.requests import Case
from llm_conformance.suites.model.wording import describe_call, pluralize


@rule("generate.stop", {"stop tokens": "speeches", "beam endings": "beam search"})
def test_stop_tokens(twin: Loaded, model: Model, check: Check) -> None:
    """Generation ends each row at its first stop token, stop string or token limit. A finished row gets no
    more tokens while other rows continue. Beams that end early are ranked by their length penalty.
    """
    missing_feature = "cannot be forced to generate given token ids; serve.stop tests its stopping instead"
    cache = default_cache(twin, model, Twin.stops, missing_feature)
    if cache.block_if_broken(check):
        return
    max_rows = 1 if block_if_batching_broken(cache, [3, 3, 3], check) else 4
    for operation in cache.twin.operations(Twin.stops):
        traits = operation.traits.copy()
        traits["options"] = cache.sample(traits["options"], few=1)
        check.that(
            "stop tokens",
            operation,
            partial(_expected_completions, omits_stop_token=operation.traits["drops_stop"]),
            *stop_cases.stop_token_sources(traits, check.effort, max_rows, cache.examples(8)),
            relation=completions_match,
            explain=partial(_explain_wrong_stop, str),
        )
    if cache.is_plain:
        check_beam_endings(check, cache)


@rule("generate.stop", {"stop strings": "speeches"})
def test_stop_strings(runtime: Runtime, model: Model, check: Check) -> None:
    """A stop string may be inside one token, span several tokens, or be a multibyte character."""
    if not (runtime.provides(Twin) and runtime.provides(Tokenizer)) or model.architecture:
        return
    for operation in runtime.open(model, Tokenizer).operations(Tokenizer.stop_strings):
        vocabulary = vocabulary_of(model)
        check.that(
            "stop strings",
            operation,
            partial(_expected_completions, to_bytes=vocabulary.to_bytes),
            *stop_cases.stop_string_sources(vocabulary, operation.traits, check.effort),
            relation=completions_match,
            explain=partial(_explain_wrong_stop, partial(_format_token_texts, vocabulary)),
        )


def _expected_completions(
    case: Case, omits_stop_token: bool = False, to_bytes: Callable[[list[int]], bytes] = bytes
) -> list[Case]:
    completions = []
    for row in case["rows"]:
        ids, reasons = stop_cases.expected_completion(row, case.get("stop_strings", ()), to_bytes)
        if omits_stop_token and "stop" in reasons:
            ids = ids[:-1]
        completions.append({"tokens": ids, "finish_reason": reasons})
    return completions


def completions_match(actual: list[Any], expected: list[Any]) -> bool:
    """If a stop token falls exactly on the limit, either finish_reason is valid."""
    return len(actual) == len(expected) and all(
        row["tokens"] == valid["tokens"] and row.get("finish_reason") in [None, *valid["finish_reason"]]
        for row, valid in zip(actual, expected, strict=True)
    )


def _format_token_texts(vocabulary: Vocabulary, ids: list[int]) -> str:
    return repr([vocabulary.token_text(id) for id in ids])


def _explain_wrong_stop(format_ids: Callable[[list[int]], str], failure: Failure) -> str:
    call, rows = describe_call(failure), failure.input["rows"]
    if failure.raised:
        return f"{call} fails when a logits processor forces the generated tokens: {failure.raised}"
    pairs = list(zip(failure.actual, failure.expected, strict=False))
    wrong_rows = [index for index, (row, valid) in enumerate(pairs) if not completions_match([row], [valid])]
    if not wrong_rows:
        return f"{call} returns {pluralize(len(failure.actual), 'row')} for a batch of {len(rows)}."
    index = wrong_rows[0]
    (actual, expected), row = pairs[index], rows[index]
    ids, expected_ids = actual["tokens"], expected["tokens"]
    if ids == expected_ids:
        problem = (
            f"reports finish_reason {actual['finish_reason']!r} instead of {expected['finish_reason'][0]!r}"
        )
    else:
        if ids[: len(expected_ids)] == expected_ids:
            problem = "stops too late"
        elif expected_ids[: len(ids)] == ids:
            problem = "stops too early"
        else:
            problem = "returns the wrong tokens"
        problem += f": it returns {format_ids(ids)} instead of {format_ids(expected_ids)}"
    if stop_strings := failure.input.get("stop_strings"):
        stops = f"the stop strings {stop_strings}"
    else:
        stops = f"the stop sequences {row['stops']}"
    subject = "The model" if len(rows) == 1 else f"Row {index} in a batch of {len(rows)}"
    return (
        f"{call} {problem}. {subject} was forced to generate {format_ids(row['says'])}, with {stops} and a "
        f"limit of {pluralize(row['limit'], 'token')}."
    )
