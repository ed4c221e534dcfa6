"""Checks that the embedding and the LM head fit the tokenizer and the config."""

import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.families import architecture
from llm_conformance.fixtures.weights import LM_HEAD_PATTERN
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import fixes, relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.model_settings import GGUF_TOKENS_KEY
from llm_conformance.suites.shared.files.steps import (
    add_to_row_count,
    first_dimension,
    replace_input_with_constant,
)
from llm_conformance.suites.shared.files.weights import (
    is_peft_adapter,
    sample_embedding_ids,
    tensor_row_reader,
    weights_or_skip,
)
from llm_conformance.suites.shared.relations import at_least

# Config keys that can give the embedding or the LM head a number of rows other than vocab_size.
VOCAB_SIZE_OVERRIDE_KEYS = re.compile(
    r"(padded|decoder|draft|tgt|src|output|input)_vocab_size|pad_vocab_size|embedding_size|prompt_types"
)


@file_rule("weights.shapes", gguf=False)
def test_every_token_has_an_embedding_row(files: ModelFiles, check: Check) -> None:
    """The stored tensors fit the tokenizer and the config. Every token has a row in the embedding."""
    vocabulary, row_count = files.vocabulary, files.embedding_row_count
    if row_count is None:
        raise Unsupported("the model has no weights or config that give the size of its embedding")
    if files.has_only_tiktoken_rank_file:
        claim(
            check,
            "rows for tokens",
            row_count,
            vocabulary.size,
            ["vocab_size"],
            lambda failure: (
                f"The tokenizer has {vocabulary.size:,} tokens, but the embedding has only "
                f"{failure.actual:,} rows. A prompt that contains one of the extra tokens will crash the "
                "model. Use the tokenizer that belongs to this checkpoint."
            ),
            relation=at_least,
        )
        return
    rows = files.read(row_count)
    ids_without_rows = [id for id in range(rows, vocabulary.size) if files.is_token(id)] or [
        vocabulary.size - 1
    ]
    embedding = files.weights.embedding if row_count.function.operation.role is Files.shape else None

    def explain(failure: Failure) -> str:
        size = (
            f"{embedding} has {rows:,} rows"
            if embedding
            else f"config.json gives the embedding {rows:,} rows"
        )
        return (
            f"The token {files.describe_token(failure.actual)} has no embedding row: {size}. A prompt that "
            "contains the token will crash the model, and converters will reject the model. Call "
            f"resize_token_embeddings({vocabulary.size}) and train the new rows, or remove the token."
        )

    def is_unused_media_or_mask_token(failure: Failure) -> bool:
        """A text model often shares its tokenizer with a multimodal or masked-LM sibling."""
        return failure.actual not in files.added_token_ids_in_prompts and bool(
            re.search("image|video|audio|mask", failure.input)
        )

    added_tokens = [vocabulary.added[id].text for id in ids_without_rows if id in vocabulary.added]
    if added_tokens and vocabulary.pieces.keys().isdisjoint(ids_without_rows):
        claim(
            check,
            "rows for tokens",
            files.token_to_id,
            row_count,
            Sweep(added_tokens.copy),
            explain,
            warn=is_unused_media_or_mask_token,
            relation=relations.has_row,
        )
    else:
        claim(
            check,
            "rows for tokens",
            files.operation(Files.last_id),
            row_count,
            ["the highest id"],
            explain,
            relation=relations.has_row,
        )


@file_rule("weights.shapes", gguf=False)
def test_most_embedding_rows_have_a_token(files: ModelFiles, check: Check) -> None:
    """Most rows of the embedding belong to a token."""
    if files.is_causal_lm and files.embedding_row_count:
        size = files.vocabulary.size
        claim(
            check,
            "tokens for rows",
            files.embedding_row_count,
            size * 3 // 2 + 1024,
            ["the number of rows"],
            lambda failure: (
                f"The embedding has {failure.actual:,} rows, but the tokenizer has only {size:,} tokens. The "
                "tokenizer belongs to another model or was truncated, so prompts and answers will be "
                "garbled. Use the tokenizer that the weights were trained with."
            ),
            relation=relations.at_most,
        )


@file_rule("weights.shapes", tokenizer=False)
def test_row_counts_match_vocab_size(files: ModelFiles, check: Check) -> None:
    """The embedding and the LM head have the number of rows that the files declare."""
    weights, model = files.weights, files.model
    if files.is_gguf:
        place = files.gguf_key_with_architecture_prefix("vocab_size")
        declared = files.operation(Files.length).after(replace_input_with_constant, value=GGUF_TOKENS_KEY)
    else:
        place = model.config_key_location("vocab_size")
        declared = files.setting.after(replace_input_with_constant, value=place)
    if files.is_gguf and model.setting(GGUF_TOKENS_KEY):
        for key in (place, "tokenizer.ggml.token_type", "tokenizer.ggml.scores"):
            claim(
                check,
                "lengths",
                files.setting if key == place else files.operation(Files.length),
                declared,
                [key] if model.setting(key) is not None else [],
                lambda failure: (
                    f"{files.describe_setting_location(failure.input)} counts {failure.actual:,} tokens, but "
                    f"{GGUF_TOKENS_KEY} has {failure.expected:,}. Runtimes will reject the file or misread "
                    "its tokens. Convert the model again."
                ),
            )
    weights_or_skip(files)
    if not files.is_gguf and (type(model.setting(place)) is not int or _config_overrides_vocab_size(files)):
        return

    def explain(failure: Failure) -> str:
        stored = f"{failure.input} has {failure.actual:,} rows"
        if files.is_gguf:
            return (
                f"{stored}, but {files.describe_setting_location(GGUF_TOKENS_KEY)} has {failure.expected:,} "
                "tokens, so llama.cpp will reject the file. In the source model, make the embedding, the LM "
                "head and vocab_size the same size, and convert it again."
            )
        other_sizes = {weights.rows(name) for name in (weights.embedding, weights.head)} - {
            None,
            failure.actual,
        }
        advice = (
            "Resize the embedding and the LM head together."
            if other_sizes
            else f"Set vocab_size to {failure.actual}."
        )
        return (
            f"{stored}, but {files.describe_setting_location(place)} requires {failure.expected:,}. The "
            f"model will not load. {advice}"
        )

    count_rows = files.operation(Files.shape).then(first_dimension)
    input_only_rows = architecture(model.model_type).embedding_rows_beyond_lm_head
    names = [name for name in (weights.embedding, weights.head) if weights.rows(name)]
    if input_only_rows and weights.embedding in names:
        expected = declared.then(add_to_row_count, extra=input_only_rows)
        claim(check, "embedding rows", count_rows, expected, [names.pop(0)], explain)
    passed = claim(check, "rows", count_rows, declared, Sweep(names.copy), explain)
    if passed and input_only_rows and weights.rows(weights.embedding) and weights.rows(weights.head):
        claim(
            check,
            "input-only ids",
            count_rows,
            count_rows.after(replace_input_with_constant, value=weights.head),
            [weights.embedding],
            lambda failure: (
                f"Ids {failure.expected} to "
                f"{failure.actual - 1}{_such_as_token_phrase(files, failure.expected)} have a row in "
                f"{failure.input} but not in {weights.head}, so the model can read them but never generate "
                "them. This architecture is designed that way. However, a repetition penalty that indexes "
                "the logits by the prompt's ids will go out of range, and llama.cpp rejects such a GGUF. Do "
                "not pad the LM head to match."
            ),
            relation=relations.at_most,
            warn=True,
        )


def _config_overrides_vocab_size(files: ModelFiles) -> bool:
    config = files.model.text_config
    keys = [key for key, value in config.items() if value not in (None, config["vocab_size"])]
    return any(map(VOCAB_SIZE_OVERRIDE_KEYS.search, keys))


def _such_as_token_phrase(files: ModelFiles, id: int) -> str:
    try:
        return f", such as {files.describe_token(id)}," if files.is_token(id) else ""
    except Unsupported:  # the model has no tokenizer
        return ""


@file_rule("weights.shapes", gguf=False, tokenizer=False)
def test_tie_word_embeddings(files: ModelFiles, check: Check) -> None:
    """An LM head is stored unless it is tied, and a tied LM head equals the embedding."""
    weights, model = weights_or_skip(files), files.model
    top_level_flag, flag = (
        model.config.get("tie_word_embeddings"),
        model.text_config.get("tie_word_embeddings"),
    )
    if (
        is_peft_adapter(files)
        or not (files.is_generative and weights.rows(weights.embedding))
        or top_level_flag not in (None, flag)
    ):
        return
    assert weights.embedding
    place, rows = model.config_key_location("tie_word_embeddings"), weights.rows(weights.embedding)
    flag_places = [place] if top_level_flag is None else sorted({place, "config.json: tie_word_embeddings"})

    def set_tie_flag(tied: bool, assumes: str) -> fixes.FixBuilder:
        edits = [{"place": flag_place, "set": tied} for flag_place in flag_places]
        return fixes.fix_from_edits(files, lambda _: edits, assumes)

    # An LM head under a name that we do not recognize would still have one row per id.
    possible_heads = {
        name
        for name, tensor in weights.tensors.items()
        if len(tensor["shape"]) == 2 and rows in tensor["shape"] and "embed_tokens" not in name
    }
    if weights.head or not possible_heads - {weights.embedding}:
        base_is_untied = model.base and model.base.text_config.get("tie_word_embeddings") is False
        assumption = (
            "the LM head was tied to the embedding in training, since a separately trained one cannot be "
            "recovered"
        )
        claim(
            check,
            "a head",
            files.operation(Files.head).using(
                names=LM_HEAD_PATTERN, default=not architecture(model.model_type).lm_head_untied_by_default
            ),
            "a stored head, or the embedding",
            [place],
            lambda _: (
                f"The checkpoint has no lm_head, and {files.describe_setting_location(place)} is "
                f"{'missing' if flag is None else 'false'}. Loading it in transformers initializes a random "
                "LM head, so the model will generate garbage. If the base model ties its embeddings, set "
                "tie_word_embeddings to true. Otherwise save the model again with its LM head."
            ),
            relation=relations.is_truthy,
            fix=None if base_is_untied else set_tie_flag(True, assumption),
        )
    if flag and weights.head and weights.rows(weights.head) == rows:
        names = [weights.embedding, weights.head]
        dtypes = {weights.tensors[name]["dtype"] for name in names}
        max_distance = 0.0 if len(dtypes) == 1 and dtypes != {"U32"} else 0.2  # allow for quantization
        readers = [tensor_row_reader(files, name) for name in names]
        claim(
            check,
            "tied head",
            files.operation(Files.tied_head_distance).using(
                read=readers, ids=sample_embedding_ids(files), place=place
            ),
            max_distance,
            [names],
            lambda _: (
                f"{files.describe_setting_location(place)} is true, but the stored {weights.head} differs "
                f"from {weights.embedding}. They were trained or merged separately, and runtimes that follow "
                "the flag will discard the LM head. Set it to false."
            ),
            relation=relations.at_most,
            fix=set_tie_flag(False, "the stored LM head is the one that was trained"),
        )
