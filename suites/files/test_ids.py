"""Checks that all of a model's files give its special tokens the same ids."""

from typing import Any

from llm_conformance.adapters.roles import Files
from llm_conformance.fixtures.tokens import AddedToken
from llm_conformance.harness.api import Check, Failure, Sweep, equals_expected
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import ModelFiles, claim, file_rule
from llm_conformance.suites.shared.files.model_settings import (
    ADDED_TOKENS_IN_TOKENIZER_CONFIG,
    ADDED_TOKENS_IN_TOKENIZER_JSON,
    MULTIMODAL_TOKEN_CONFIG_KEYS,
    SPECIAL_TOKEN_LIKE_PATTERN,
)
from llm_conformance.suites.shared.files.steps import replace_input_with_constant

ADDED_TOKEN_LIST_LOCATIONS = (
    ADDED_TOKENS_IN_TOKENIZER_CONFIG,
    "added_tokens.json",
    ADDED_TOKENS_IN_TOKENIZER_JSON,
    "tokenizer.json: post_processor",
)
EXTRA_SPECIAL_TOKEN_LIST_LOCATIONS = [
    "tokenizer_config.json: additional_special_tokens",
    "tokenizer_config.json: extra_special_tokens",
    "special_tokens_map.json: additional_special_tokens",
]
WHY_MISSING_TOKEN_MATTERS = (
    "When transformers loads the tokenizer it will add the token under a new id that the model never "
    "learned, and other runtimes will split it into pieces."
)


@file_rule("special.ids", gguf=False)
def test_added_token_lists_agree(files: ModelFiles, check: Check) -> None:
    """Every list of added tokens in the model's files gives each token the same id."""
    token_to_id = files.token_to_id
    for place in ADDED_TOKEN_LIST_LOCATIONS:
        if not place.startswith("tokenizer.json"):
            files.model.json(place.partition(": ")[0])  # raises a clear error if the file is unreadable

        def explain(failure: Failure, place: str = place) -> str:
            token, listed_id = failure.input, failure.actual
            conflict = (
                "has no such token" if failure.expected is None else f"gives it the id {failure.expected}"
            )
            if files.is_token(listed_id) and files.vocabulary.token_text(listed_id) != token:
                conflict += f", and has {files.describe_token(listed_id)} at the listed id"
            return (
                f"{files.describe_setting_location(place)} gives {token} the id {listed_id}, but the "
                f"tokenizer {conflict}. Runtimes read different files, so they will give the model different "
                "ids. Correct the wrong entry, or save the whole tokenizer again into an empty folder."
            )

        tokens = files.read(files.operation(Files.listed), place)
        claim(
            check,
            f"ids in {place}",
            files.operation(Files.listed_as).using(place=place),
            token_to_id,
            Sweep(tokens.copy),
            explain,
            relation=relations.absent_or_equal,
            warn=lambda failure: _affects_only_reserved_tokens(files, failure.input, failure.actual),
        )


def _affects_only_reserved_tokens(files: ModelFiles, text: str, id: Any) -> bool:
    token_at_id = files.vocabulary.added.get(id) if type(id) is int else None
    return AddedToken(text, True).reserved and (token_at_id is None or token_at_id.reserved)


@file_rule("special.ids", gguf=False)
def test_special_tokens_exist(files: ModelFiles, check: Check) -> None:
    """The BOS, EOS, unknown and additional special tokens are in the vocabulary."""
    roles = [role for role in ("bos", "eos", "unk") if files.model.token(role)]
    claim(
        check,
        "named tokens",
        files.read_token_id_setting,
        "a token of the vocabulary",
        [files.model.special_token_locations(role)[0] for role in roles],
        lambda failure: (
            f"{files.describe_setting_location(failure.input)} is {failure.actual}, which is not in the "
            f"vocabulary. {WHY_MISSING_TOKEN_MATTERS} Set it to a token that this tokenizer has."
        ),
        relation=relations.is_not_unknown_token,
    )
    for place in EXTRA_SPECIAL_TOKEN_LIST_LOCATIONS if files.has_tokenizer_json else []:
        claim(
            check,
            place,
            files.operation(Files.unlisted).using(find=files.token_to_id.function),
            [],
            [place],
            lambda failure: (
                f"{files.describe_setting_location(failure.input)} lists {failure.actual[0]}, which is not "
                f"in tokenizer.json. {WHY_MISSING_TOKEN_MATTERS} Remove it from the list, or add it to the "
                "tokenizer and resize the embeddings."
            ),
        )


@file_rule("special.ids", gguf=False, tokenizer=False)
def test_special_tokens_map_agrees(files: ModelFiles, check: Check) -> None:
    """The special tokens are the same in special_tokens_map.json and tokenizer_config.json."""

    def explain(failure: Failure) -> str:
        key = failure.input.rpartition(" ")[2]
        return (
            f"{key} is {failure.expected} in tokenizer_config.json, but {failure.actual} in "
            "special_tokens_map.json. Which one is used depends on the runtime and its version. Make them "
            "the same."
        )

    def is_harmless(failure: Failure) -> bool:
        ids = {files.vocabulary.ids.get(str(text)) for text in (failure.actual, failure.expected)}
        return failure.input.endswith(("pad_token", "unk_token")) or ids <= set(files.stop_ids)

    for role in ("bos", "eos", "pad", "unk"):
        if len(files.model.special_token_locations(role)) == 2:
            expected = files.setting.after(
                replace_input_with_constant, value=f"tokenizer_config.json: {role}_token"
            )
            place = f"special_tokens_map.json: {role}_token"
            claim(
                check,
                "token map",
                files.setting,
                expected,
                [place],
                explain,
                warn=is_harmless,
                relation=relations.equal_if_both_set,
            )


@file_rule("special.ids", gguf=False)
def test_config_ids_match_tokenizer(files: ModelFiles, check: Check) -> None:
    """The BOS, EOS and media token ids in the configs match the tokenizer."""
    if not files.is_generative:
        return
    if (bos := files.special_token_id("bos")) is not None:
        tokenizer_bos = files.read_token_id_setting.after(
            replace_input_with_constant, value=files.model.special_token_locations("bos")[0]
        )
        claim(
            check,
            "BOS id",
            files.setting,
            tokenizer_bos,
            files.config_locations_that_set("bos_token_id"),
            lambda failure: (
                f"{files.describe_setting_location(failure.input)} is "
                f"{files.describe_token(failure.actual)}, but the tokenizer's BOS is "
                f"{files.describe_token(bos)}. Runtimes and converters that take BOS from the config will "
                f"use the wrong token. Set it to {bos}."
            ),
            relation=relations.absent_or_equal,
            warn=lambda failure: (
                bos not in files.added_token_ids_in_prompts
                and files.is_token(failure.actual)
                and not files.is_ordinary_token(failure.actual)
            ),
        )

    eos, eos_place = files.special_token_id("eos"), files.model.config_key_location("eos_token_id")
    if (
        eos is not None
        and eos_place not in files.stop_id_setting_locations
        and files.model.setting(eos_place)
    ):
        claim(
            check,
            "EOS id",
            files.read_token_id_settings,
            sorted({eos, *files.stop_ids}),
            [[eos_place]],
            lambda failure: (
                f"{files.describe_setting_location(eos_place)} is {files.describe_token(failure.actual[0])}, "
                f"but the tokenizer's EOS is {files.describe_token(eos)}. Runtimes that do not read "
                f"generation_config.json will not stop at the end of an answer. Set it to {eos}."
            ),
            relation=relations.contains_any,
        )

    media_places = [
        place for key in MULTIMODAL_TOKEN_CONFIG_KEYS for place in files.config_locations_that_set(key)
    ]
    claim(
        check,
        "media tokens",
        files.setting,
        files.control_token_id_ranges(*map(files.model.setting, media_places)),
        # Some architectures mark media with a negative id, which their processor inserts.
        [place for place in media_places if not str(files.model.setting(place)).startswith("-")],
        lambda failure: (
            f"{files.describe_setting_location(failure.input)} is {files.describe_token(failure.actual)}, "
            "but should be a special token. The model inserts image, video or audio features at that id, and "
            "no prompt will use it as their placeholder. Give the config and the tokenizer the id that the "
            "model was trained with."
        ),
        relation=relations.all_ids_in_ranges,
    )


@file_rule("special.ids", gguf=True)
def test_gguf_special_ids(files: ModelFiles, check: Check) -> None:
    """A GGUF's BOS is a control token, and its special tokens have the same ids as in the source model."""
    key = "tokenizer.ggml.bos_token_id"
    claim(
        check,
        "BOS of the GGUF",
        files.setting,
        files.control_token_id_ranges(files.model.setting(key)),
        [key],
        lambda failure: (
            f"{files.describe_setting_location(key)} is {files.describe_token(failure.actual)}, but should "
            "be a special token. Every prompt that gets a BOS will start with the wrong token. Set it to the "
            "id of the model's BOS token."
        ),
        relation=relations.all_ids_in_ranges,
        warn=lambda _: (
            not files.ids_prepended_to_every_text and "bos_token" not in (files.model.chat_template or "")
        ),
    )
    if (source := files.source) is None:
        return

    def explain_added_token(failure: Failure) -> str:
        in_gguf = "is missing from" if failure.actual is None else f"has the id {failure.actual} in"
        return (
            f"{failure.input} has the id {failure.expected} in the source model, but {in_gguf} the GGUF. In "
            "llama.cpp, the model will not get the id that it was trained on. Convert the model again from "
            "this folder."
        )

    def explain_bos(failure: Failure) -> str:
        actual = "missing" if failure.actual is None else files.describe_token(failure.actual)
        return (
            f"{files.describe_setting_location(key)} is {actual}, but the source model's BOS is "
            f"{source.describe_token(bos)}. Prompts will start with the wrong token. Set it to {bos}."
        )

    claim(
        check,
        "added tokens of the GGUF",
        files.token_to_id,
        source.token_to_id,
        Sweep(lambda: _added_tokens_kept_by_gguf_conversion(source)),
        explain_added_token,
        warn=lambda failure: _affects_only_reserved_tokens(files, failure.input, failure.expected),
    )
    if (bos := source.special_token_id("bos")) is not None and bos in source.added_token_ids_in_prompts:
        relation = (
            relations.absent_or_equal
            if files.model.setting("tokenizer.ggml.model") == "llama"
            else equals_expected
        )
        claim(check, "BOS of the source", files.setting, bos, [key], explain_bos, relation=relation)


def _added_tokens_kept_by_gguf_conversion(source: ModelFiles) -> list[str]:
    """llama.cpp's converter drops added tokens that have no row, and replaces U+2581 in ordinary ones."""
    return [
        token.text
        for id, token in source.vocabulary.added.items()
        if id < source.vocabulary.rows
        and token.text.strip()
        and (token.special or SPECIAL_TOKEN_LIKE_PATTERN.fullmatch(token.text))
    ]
