"""How a runtime's generation treats particular ids."""

from functools import partial

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import ShortHead, Twin
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.weights import read_weights
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Failure,
    Given,
    Loaded,
    Runtime,
    Sweep,
    rule,
)
from llm_conformance.suites.model.controls import PROBE_PROMPT, cache_classes, read_loaded_config
from llm_conformance.suites.model.histories import ORDINARY_IDS
from llm_conformance.suites.model.outputs import next_token_logits_match, report_next_token_mismatch
from llm_conformance.suites.model.wording import describe_logit_error, format_options


@rule("pad.no_collision", {"ordinary prompt": "prompt", "generation": "prompt"})
def test_generation_does_not_mask_real_tokens(
    runtime: Runtime, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """With default options, generation does not mask an ordinary text token as padding."""
    if not runtime.provides(Twin):
        return
    twin = runtime.open(model, Twin)
    if not twin.operations(Twin.next_logits):
        return
    cache = cache_classes(twin, model)[0]
    uncached = cache.twin.operation(Twin.uncached)
    relation = partial(next_token_logits_match, tolerance=cache.tolerance)
    for operation in cache.twin.operations(Twin.next_logits):
        logits = operation(PROBE_PROMPT)
        is_correct = not isinstance(logits, Raised) and relation(logits, uncached(PROBE_PROMPT))
        if not is_correct and cache.block_if_broken(check):
            continue
        options: ClaimOptions = {
            "relation": relation,
            "show": report_next_token_mismatch,
            "explain": _explain_default_generation,
        }
        if not check.control("ordinary prompt", operation, uncached, PROBE_PROMPT, **options):
            continue
        # A fallback pad id is a small number, so the twin has it too. The pad id in the twin's own config is
        # not a fallback, and the real model's pad id is checked by the `files` runtime.
        configured_pad = _configured_pad_id(twin)
        ids = [id for id in range(ORDINARY_IDS.stop) if id in vocabulary.pieces and id != configured_pad]
        check.that(
            "generation",
            operation,
            uncached,
            Sweep(lambda ids=ids: ([id, PROBE_PROMPT[0]] for id in ids), pack=8),  # type: ignore[misc]
            relation=relation,
            show=report_next_token_mismatch,
            explain=partial(_explain_masked_token, vocabulary),
        )


def _configured_pad_id(twin: Loaded) -> int | None:
    config = read_loaded_config(twin)
    return (config | (config.get("text_config") or {})).get("pad_token_id")


def _explain_default_generation(failure: Failure) -> str:
    if failure.raised:
        return f"Generation with default options fails on an ordinary prompt: {failure.raised}"
    return (
        "On an ordinary prompt, generation with default options gives different logits than an uncached "
        f"forward pass ({describe_logit_error(failure.reported_values[1]['e'])})."
    )


def _explain_masked_token(vocabulary: Vocabulary, failure: Failure) -> str:
    if failure.raised:
        return _explain_default_generation(failure)
    id = failure.input[0]
    return (
        f"Generation with default options gives wrong logits when the prompt contains id {id}, the text "
        f"{vocabulary.token_text(id)!r} ({describe_logit_error(failure.reported_values[1]['e'])}). "
        "The id appears to be masked as padding. Pass the model's pad id explicitly."
    )


@rule("weights.input_only_ids", {"penalty applies": "penalty", "penalties": "penalty"})
def test_input_only_ids(runtime: Runtime, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Generation and its penalties handle a prompt id that has an embedding row but no lm_head row."""
    embedding_rows, head_rows = _embedding_and_head_rows(model)
    ids = [id for id in vocabulary.added if head_rows <= id < embedding_rows]
    if not ids:
        raise Unsupported("this model has no input-only tokens: every token has a row in lm_head")
    if not runtime.provides(ShortHead):
        raise Unsupported(
            f"{runtime.name} is not tested on models with more embedding rows than lm_head rows"
        )
    loaded = runtime.open(model, ShortHead, embedding_rows=embedding_rows, head_rows=head_rows)
    word = PROBE_PROMPT[0]
    try:
        for operation in loaded.operations(ShortHead.changed_logits):
            for options in operation.traits["options"]:
                if set(options) & set(operation.traits["effects"]):
                    ordinary = {"prompt": [word, PROBE_PROMPT[1], word], "options": options}
                    details: ClaimOptions = {
                        "relation": any_logit_changed,
                        "explain": _explain_ignored_penalty,
                    }
                    check.control("penalty applies", operation, lambda _: "some ids", ordinary, **details)
            # The word is repeated, so that n-gram penalties and prompt lookup find the id that follows it.
            cases = [
                {"prompt": [word, id, word], "options": options}
                for options in operation.traits["options"]
                for id in sorted({min(ids), max(ids)})
            ]
            check.that(
                "penalties",
                operation,
                lambda _: [word],
                Given(cases),
                relation=only_allowed_logits_changed,
                explain=_explain_input_only_id,
            )
    finally:
        runtime.close()  # an index past the end of the logits may have corrupted the heap


def only_allowed_logits_changed(changed: list[int], allowed: list[int]) -> bool:
    return set(changed) <= set(allowed)


def any_logit_changed(changed: list[int], _: object) -> bool:
    return len(changed) > 0


def _explain_ignored_penalty(failure: Failure) -> str:
    options = format_options(failure.input["options"])
    if failure.raised:
        return f"Generation with {options} fails on a prompt with a repeated ordinary token: {failure.raised}"
    return f"Generation ignores {options}: no logit changes, although the prompt repeats a token."


def _explain_input_only_id(failure: Failure) -> str:
    options = format_options(failure.input["options"]) or "default options"
    when = f"when the prompt contains id {failure.input['prompt'][1]}, which has no row in lm_head"
    if failure.raised:
        return f"Generation with {options} fails {when}: {failure.raised}"
    return f"Generation with {options} changes the logit of some other token {when}."


def _embedding_and_head_rows(model: Model) -> tuple[int, int]:
    """Uses the stored tensors if both exist, and otherwise the sizes that the config implies."""
    weights = read_weights(model)
    embedding, head = weights.rows(weights.embedding), weights.rows(weights.head)
    if embedding and head:
        return embedding, head
    declared = model.text_config.get("vocab_size", 0)
    return declared + architecture(model.model_type).embedding_rows_beyond_lm_head, declared
