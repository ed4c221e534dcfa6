"""Checks that the markers in a chat template, such as <|im_end|>, are single special tokens."""

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.gguf_vocabulary import LLAMA_CPP_STOP_TOKENS
from llm_conformance.harness.api import Check, Failure, Sweep
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import (
    CHAT_WITH_FOLLOW_UP,
    SINGLE_USER_MESSAGE_CHAT,
    SYSTEM_MESSAGE_ONLY,
    ModelFiles,
    claim,
    file_rule,
)
from llm_conformance.suites.shared.files.model_settings import (
    ADDED_TOKENS_IN_TOKENIZER_CONFIG,
    ADDED_TOKENS_IN_TOKENIZER_JSON,
    SPECIAL_TOKEN_LIKE_PATTERN,
)
from llm_conformance.suites.shared.relations import one_of


@file_rule("special.stable")
def test_template_special_tokens_are_in_vocabulary(files: ModelFiles, check: Check) -> None:
    """Each marker that the chat template writes, such as <|im_end|>, is a token in the vocabulary."""
    render = files.chat()
    chats = [
        chat
        for chat in (
            CHAT_WITH_FOLLOW_UP,
            SINGLE_USER_MESSAGE_CHAT,
            SYSTEM_MESSAGE_ONLY + SINGLE_USER_MESSAGE_CHAT,
        )
        if isinstance(render(chat), str)
    ]
    without_added_tokens = files.vocabulary.added_token_regex.sub(" ", " ".join(files.sample_prompts))
    markers = [
        marker
        for marker in dict.fromkeys(SPECIAL_TOKEN_LIKE_PATTERN.findall(without_added_tokens))
        if marker[1] in "|｜" or "_" in marker
    ]
    claim(
        check,
        "markers",
        render.then(files.operation(Files.unknown).using(markers=markers, find=files.token_to_id.function)),
        [],
        Sweep(chats.copy),
        lambda failure: (
            f"The chat template writes {' and '.join(failure.actual[:3])}, which the vocabulary does not "
            "have, so the model sees each such marker as several ordinary tokens. Unless it was trained that "
            "way, use the template that belongs to this tokenizer, or add the missing tokens and train them."
        ),
        # Some models were fine-tuned with markers as ordinary text. Their turns still end with a stop token.
        warn=files.stops_at_turn_end,
    )


@file_rule("special.stable", gguf=False)
def test_control_token_flags(files: ModelFiles, check: Check) -> None:
    """Control tokens are marked as special, and are recognized whatever text surrounds them."""
    if not files.has_tokenizer_json:
        return
    added, used_ids = files.vocabulary.added, {*files.added_token_ids_in_prompts, *files.stop_ids}
    is_special = files.operation(Files.listed_as).using(place=ADDED_TOKENS_IN_TOKENIZER_JSON, field="special")
    if files.model.setting(ADDED_TOKENS_IN_TOKENIZER_CONFIG):
        claim(
            check,
            "special in both files",
            files.operation(Files.listed_as).using(place=ADDED_TOKENS_IN_TOKENIZER_CONFIG, field="special"),
            is_special,
            Sweep(lambda: [token.text for token in added.values()]),
            lambda failure: (
                f"{failure.input} is marked as special in only one of tokenizer.json and "
                "tokenizer_config.json. Some runtimes will print it in answers, and others will hide it. "
                'Give it the same "special" value in both files.'
            ),
            relation=relations.equal_if_both_set,
            warn=True,
        )
    claim(
        check,
        "stop tokens are special",
        is_special,
        True,
        [added[id].text for id in files.stop_ids if id in added and not added[id].files_disagree_on_special],
        lambda failure: (
            f"The stop token {failure.input} is not marked as special in tokenizer.json, so it will be "
            'printed at the end of answers. Set its "special" field to true.'
        ),
        warn=True,
    )
    contexts = [
        [before, token.text, after]
        for id, token in added.items()
        if id in used_ids
        for before in ("", " ", "a", "\n")
        for after in ("", " ", "a")
    ]
    claim(
        check,
        "matching in context",
        files.operation(Files.count),
        1,
        Sweep(contexts.copy),
        lambda failure: (
            f"tokenizer.json does not recognize the token {failure.input[1]} in the text "
            f"{''.join(failure.input)!r}, and splits it into pieces. That affects both training data and "
            "prompts. "
            'Set its "normalized" and "single_word" fields to false.'
        ),
        warn=not files.sample_prompts,
    )


@file_rule("special.stable", gguf=True)
def test_gguf_control_token_types(files: ModelFiles, check: Check) -> None:
    """A GGUF does not store control tokens as ordinary text."""
    markers = SPECIAL_TOKEN_LIKE_PATTERN.findall(" ".join(files.sample_prompts))
    ids = {files.read(files.token_to_id, text) for text in set(markers)} - {None}
    ids |= {id for id in files.stop_ids if files.is_token(id) and not files.is_ordinary_token(id)}
    if source := files.source:
        ids |= {
            id
            for text, id in source.vocabulary.control_tokens.items()
            if files.vocabulary.token_text(id) == text
        }

    def llama_cpp_knows_by_name(id: int) -> bool:
        return files.vocabulary.token_text(id) in LLAMA_CPP_STOP_TOKENS

    def explain(failure: Failure) -> str:
        affected = "As a result, llama.cpp"
        if llama_cpp_knows_by_name(failure.input):
            affected = "Although llama.cpp recognizes this token by its name, other GGUF runtimes"
        return (
            f"The control token {files.describe_token(failure.input)} has the type {failure.actual} in "
            f"tokenizer.ggml.token_type, where CONTROL is expected. {affected} will split it into pieces in "
            "prompts, and print it in answers. Mark it as special in the source model's tokenizer files, and "
            "convert the model again."
        )

    claim(
        check,
        "token types",
        files.operation(Files.token_type),
        ["CONTROL", "USER_DEFINED", "UNKNOWN"],
        Sweep(lambda: sorted(ids, key=lambda id: (llama_cpp_knows_by_name(id), id))),
        explain,
        warn=lambda failure: llama_cpp_knows_by_name(failure.input),
        relation=one_of,
    )
