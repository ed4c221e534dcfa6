"""Finds the embedding and LM head rows that a model relies on, and checks that they are trained."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Check, Failure, Pipeline, Sweep
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim
from llm_conformance.suites.shared.files.model_settings import MULTIMODAL_TOKEN_CONFIG_KEYS
from llm_conformance.suites.shared.files.weights import quantization_error, tensor_row_reader

# What Files.row_state returns for a row that looks newly initialized. It may have had a little training.
ROW_LOOKS_RANDOMLY_INITIALIZED = "as random as a new row"


@dataclass(frozen=True)
class UsedTokenRows:
    tensor_name: str
    used_ids: set[int]
    ids_needed_by_every_chat: set[int]  # every simple chat depends on these
    added_token_ids_never_used: set[
        int
    ]  # added tokens that are not reserved, and that nothing in the files uses

    @property
    def used_ids_most_important_first(self) -> list[int]:
        return sorted(self.used_ids, key=lambda id: (id not in self.ids_needed_by_every_chat, id))


def find_embedding_rows_model_uses(files: ModelFiles, checkpoint: ModelFiles) -> list[UsedTokenRows]:
    """The rows in `checkpoint` that the tokenizer, chat template and configs of `files` rely on."""
    weights = checkpoint.weights
    if not (weights.embedding and weights.rows(weights.embedding)):
        return []
    vocabulary = files.vocabulary
    stop_ids = files.stop_ids if checkpoint.is_generative else []
    end_ids = files.turn_end_ids[:1] or stop_ids[:1]
    prompt_ids = set(files.added_token_ids_in_prompts)
    input_ids = prompt_ids | set(files.added_token_ids_in(files.model.chat_template or ""))

    # Most architectures replace a media token's row with the image or audio features.
    media_places = [
        place for key in MULTIMODAL_TOKEN_CONFIG_KEYS for place in files.config_locations_that_set(key)
    ]
    media_ids = set(files.read(files.read_token_id_settings, media_places))
    if files.is_gguf:  # a GGUF has no keys for media tokens
        media_ids = {id for text, id in vocabulary.ids.items() if re.search("image|video|audio|vision", text)}
    if "cross_attention_layers" in files.model.text_config:  # these models do read the image token's row
        input_ids |= {id for text, id in vocabulary.ids.items() if "image" in text}
        media_ids = set()

    pad_ids = {
        files.special_token_id("pad"),
        *files.read(files.read_token_id_settings, files.config_locations_that_set("pad_token_id")),
    }
    pad_ids |= {id for text, id in vocabulary.ids.items() if "pad" in text.lower()}
    added_ids = {id for id, token in vocabulary.added.items() if not token.reserved and token.text.strip()}
    unreferenced = added_ids - input_ids - set(stop_ids) - pad_ids - media_ids - {vocabulary.unknown_id}
    output_ids = {*stop_ids, *end_ids}
    if not weights.head:
        used = (input_ids - media_ids) | output_ids
        return [UsedTokenRows(weights.embedding, used, {*prompt_ids, *end_ids}, unreferenced)]
    # Training does not update the pad token's embedding row, and the model learns to work with it as it is.
    embedding = UsedTokenRows(weights.embedding, input_ids - media_ids - pad_ids, prompt_ids, unreferenced)
    head = UsedTokenRows(weights.head, output_ids, set(end_ids), set())
    return [embedding, head] if weights.rows(weights.head) else [embedding]


def row_count_of_ordinary_tokens(files: ModelFiles, name: str) -> int:
    """The number of rows in a matrix up to the last token that is not an added token."""
    return min(max(files.vocabulary.pieces) + 1, files.weights.rows(name) or 0)


def sample_unused_token_ids(files: ModelFiles, name: str, used: Collection[int]) -> list[int]:
    """A few ids that never occur in text: reserved tokens, and rows that have no token."""
    rows, added = files.weights.rows(name) or 0, files.vocabulary.added
    unused = [id for id, token in added.items() if token.reserved and id not in used and id < rows]
    unused += [id for id in range(rows)[-2:] if not files.is_token(id)]
    return sorted({*unused[:2], *unused[-4:]})


def untrained_row_detector(files: ModelFiles, name: str, unused: list[int]) -> Pipeline:
    """Maps an id to "trained", or to the kind of initial value that its row resembles."""
    initializer_range = files.model.text_config.get("initializer_range")
    return files.operation(Files.row_state).using(
        name=name,
        read=tensor_row_reader(files, name),
        tokens=row_count_of_ordinary_tokens(files, name),
        unused=unused,
        noise=initializer_range if isinstance(initializer_range, float) else 0.02,
        rounding=quantization_error(files, name),
    )


def describe_untrained_row(state: str) -> str:
    """Completes the sentence "The row is ..."."""
    return (
        "indistinguishable from a randomly initialized row"
        if state == ROW_LOOKS_RANDOMLY_INITIALIZED
        else state
    )


def claim_token_rows_are_trained(files: ModelFiles, check: Check, rows: UsedTokenRows) -> None:
    name = rows.tensor_name
    row_count = files.weights.rows(name) or 0
    pipeline = untrained_row_detector(files, name, sample_unused_token_ids(files, name, rows.used_ids))

    def explain(failure: Failure) -> str:
        training = (
            "has had little or no training"
            if failure.actual == ROW_LOOKS_RANDOMLY_INITIALIZED
            else "was never trained"
        )
        if failure.input not in rows.used_ids:
            advice = "Nothing in the model's files uses this token. Before you use it, train"
        elif name == files.weights.head or failure.input in files.stop_ids:
            advice = (
                "Generation must stop on this token, but the model has not learned to generate it and will "
                "run on. Train"
            )
        else:
            advice = (
                "Prompts contain this token, but the model has not learned what it means. Use a token that "
                "it was trained with, or train"
            )
        return (
            f"The token {files.describe_token(failure.input)} {training}: its row in {name} is "
            f"{describe_untrained_row(failure.actual)}. {advice} the embedding and the LM head too (with "
            "LoRA, list them in modules_to_save)."
        )

    def is_uncertain(failure: Failure) -> bool:
        if failure.actual == ROW_LOOKS_RANDOMLY_INITIALIZED:
            return True
        return failure.actual != "near zero" and failure.input not in rows.ids_needed_by_every_chat

    ids = [id for id in rows.used_ids_most_important_first if 0 <= id < row_count]
    claim(check, f"used rows of {name}", pipeline, "trained", Sweep(ids.copy), explain, warn=is_uncertain)
    ids = sorted(id for id in rows.added_token_ids_never_used if id < row_count)[-256:]
    claim(check, f"other rows of {name}", pipeline, "trained", Sweep(ids.copy), explain, warn=True)
