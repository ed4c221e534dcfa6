"""Checks the pad token that a model's files declare."""

import itertools
import re
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.errors import ModelError
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.model_settings import RANK_FILE_HAS_NO_SPECIAL_TOKENS_REASON
from llm_conformance.suites.shared.files.used_rows import (
    ROW_LOOKS_RANDOMLY_INITIALIZED,
    sample_unused_token_ids,
    untrained_row_detector,
)

# Matches <pad>, [PAD], <|PAD_TOKEN|> and <|finetune_right_pad_id|>, but not <|scratchpad|> or <|image_pad|>.
PAD_TOKEN_PATTERN = re.compile(r"[\W_]*(finetune_right_)?pad(ding)?(_?(token|id))?[\W_]*", re.I)
MAX_RESERVED_PAD_CANDIDATES = 8  # each one costs a read of the weights


@file_rule("pad.no_collision")
def test_pad_token(files: ModelFiles, check: Check) -> None:
    """The pad token has an embedding row, and is neither an ordinary token nor an end token."""
    if files.has_only_tiktoken_rank_file:
        raise Unsupported(RANK_FILE_HAS_NO_SPECIAL_TOKENS_REASON)
    if files.is_gguf:
        places = ["tokenizer.ggml.padding_token_id"]
    else:
        places = files.model.special_token_locations("pad") or ["tokenizer_config.json: pad_token"]
        places += files.config_locations_that_set("pad_token_id")
    pad_by_place = {place: files.read(files.read_token_id_setting, place) for place in places}
    # Report each pad token once, however many files declare it.
    places_by_pad: dict[str, list[str]] = {}
    for place, pad in pad_by_place.items():
        places_by_pad.setdefault(repr(pad), []).append(place)
    for group in places_by_pad.values():
        _claim_pad_is_usable(files, check, group, pad_by_place[group[0]])


def _claim_pad_is_usable(files: ModelFiles, check: Check, places: list[str], pad: Any) -> None:
    row_count = files.embedding_row_count
    rows, vocab_size = files.read(row_count) if row_count else files.vocabulary.size, files.vocabulary.size
    location = files.describe_setting_location(places[0])
    if len(places) > 1:
        location += f" (and in {', '.join(place.partition(':')[0] for place in places[1:])})"
    declaration = f"{location} is {files.describe_token(pad)}"
    inputs = Sweep(places.copy)

    def suggest_replacement() -> str:
        if (unused := _find_unused_token(files, rows)) is None:
            return (
                "No existing token is known to be unused, so add a new pad token and resize the embeddings."
            )
        return f"Use {files.describe_token(unused)} as the pad token, since nothing else uses it."

    def explain_unknown_token(_: Failure) -> str:
        if rows > vocab_size:
            effect = "The embedding has a spare row for that id, but other runtimes will find no pad token."
        else:
            effect = "The embedding has no row for that id, so the first padded batch will crash."
        return (
            f"{declaration}, so transformers will add it under the new id {vocab_size}. {effect} "
            f"{suggest_replacement()}"
        )

    def explain_not_special(_: Failure) -> str:
        if files.is_ordinary_token(pad):
            return (
                f"{declaration}, but should be a special token. Wherever that text occurs it will be masked, "
                f"or dropped from the output and the loss. {suggest_replacement()}"
            )
        return f"{declaration}, so padding a batch will crash. {suggest_replacement()}"

    fix = fixes.fix_from_edits(
        files, lambda _: fixes.edits_setting_special_token(files, places, _find_unused_token(files, rows))
    )
    passed = places[0].endswith("_id") or claim(
        check,
        "pad is a token",
        files.read_token_id_setting,
        "a token of the vocabulary",
        inputs,
        explain_unknown_token,
        relation=relations.is_not_unknown_token,
        fix=fix,
        warn=rows > vocab_size,
    )
    passed = passed and claim(
        check,
        "pad has a row",
        files.read_token_id_setting,
        row_count or rows,
        inputs,
        lambda _: (
            f"{declaration}, but the embedding has rows only for ids up to {rows - 1}. The first padded "
            f"batch will crash. Resize the embeddings, or choose another pad token. {suggest_replacement()}"
        ),
        relation=relations.has_row,
        fix=fix,
    )
    if not passed or pad is None or isinstance(pad, list):
        return
    if type(pad) is not int or pad < 0 or files.is_ordinary_token(pad):
        claim(
            check,
            "pad is no text",
            files.read_token_id_setting,
            files.control_token_id_ranges(),
            inputs,
            explain_not_special,
            relation=relations.all_ids_in_ranges,
            fix=fix,
        )
    elif files.is_generative:
        # A fine-tuned model must learn to generate these. Any other stop id, such as the base model's EOS,
        # is safe to pad with.
        end_ids = {
            id for id in (files.special_token_id("eos"), *files.turn_end_ids[:1]) if id is not None
        } or set(files.stop_ids)

        def explain_collision(_: Failure) -> str:
            if pad in end_ids:
                return (
                    f"{declaration}, which is also an end token. A trainer that masks padding masks the end "
                    "token too, so the fine-tuned model never learns to stop. Choose another pad token "
                    f"before fine-tuning. {suggest_replacement()}"
                )
            return (
                f"{declaration}, which also appears in prompts. An attention mask that is built from the pad "
                f"id will hide it there. {suggest_replacement()}"
            )

        claim(
            check,
            "pad has no other use",
            files.read_token_id_setting,
            sorted({*end_ids, *files.added_token_ids_in_prompts}),
            inputs,
            explain_collision,
            relation=relations.is_none_of,
            fix=fix,
            warn=True,
        )


def _find_unused_token(files: ModelFiles, rows: int) -> int | None:
    """A special token that has an embedding row and is known to have no other use.

    That is the tokenizer's own pad token, a token named like one, or a reserved token with untrained rows.
    Being absent from the templates is not enough: a model may be fine-tuned to read or write any token.
    """
    in_use = {
        *files.added_token_ids_in_prompts,
        *files.stop_ids,
        *files.tool_call_end_ids,
        files.special_token_id("bos"),
        files.special_token_id("eos"),
    }
    # This includes named templates, such as one for tools. A template may build a token from its bare name.
    templates = f"{files.model.templates} {files.model.tokenizer_config.get('chat_template')}"
    candidates = {
        id: token
        for id, token in sorted(files.vocabulary.added.items(), reverse=True)
        if token.special and id not in in_use and id < rows and token.text.strip("<>[]|｜/") not in templates
    }
    if (tokenizer_pad := files.special_token_id("pad")) in candidates:
        return tokenizer_pad
    named_like_pad = (
        id
        for id, token in candidates.items()
        if PAD_TOKEN_PATTERN.fullmatch(token.text) and not token.reserved
    )
    reserved = [id for id, token in candidates.items() if token.reserved][:MAX_RESERVED_PAD_CANDIDATES]
    return next(
        itertools.chain(
            named_like_pad, (id for id in reserved if _token_has_untrained_embeddings(files, id))
        ),
        None,
    )


def _token_has_untrained_embeddings(files: ModelFiles, id: int) -> bool:
    """Whether both the embedding row and the LM head row are untrained. False if they cannot be read."""
    try:
        names = [name for name in (files.weights.embedding, files.weights.head) if name]
        if not names or not all(id < (files.weights.rows(name) or 0) for name in names):
            return False
        states = [
            files.read(untrained_row_detector(files, name, sample_unused_token_ids(files, name, [id])), id)
            for name in names
        ]
    except (ModelError, Unsupported):  # the weights.* properties report these
        return False
    return {"trained", ROW_LOOKS_RANDOMLY_INITIALIZED}.isdisjoint(states)
