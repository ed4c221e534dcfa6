"""Compares a model's added tokens with its base model's."""

from llm_conformance.adapters.roles import Files
from llm_conformance.harness.api import Failure, Sweep
from llm_conformance.suites.base.comparison import Comparison, base_rule
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.model_files import claim
from llm_conformance.suites.shared.files.model_settings import (
    ADDED_TOKENS_IN_TOKENIZER_CONFIG,
    ADDED_TOKENS_IN_TOKENIZER_JSON,
)
from llm_conformance.suites.shared.files.steps import replace_input_with_constant
from llm_conformance.suites.shared.relations import one_of


@base_rule("base.special")
def test_added_tokens_are_kept(pair: Comparison) -> None:
    """The base model's added tokens keep their ids, and its special tokens stay special."""
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    used_in_base = {
        *base.added_token_ids_in_prompts,
        *base.stop_ids,
        *base.added_token_ids_in(base.model.chat_template or ""),
    }
    # A fine-tune may rename a token that nothing uses. Converters drop tokens that have no embedding row.
    tokens = [
        token.text
        for id, token in base.vocabulary.added.items()
        if id < files.vocabulary.rows
        and not token.reserved
        and (id in used_in_base or token.text in files.vocabulary.ids)
    ]

    def explain_id(failure: Failure) -> str:
        here = "is missing from" if failure.actual is None else f"has the id {failure.actual} in"
        return (
            f"{failure.input} has the id {failure.expected} in the base model, but {here} this model's "
            "tokenizer. Text that contains the token will not get the id that the model was trained on. "
            "Start again from the base model's tokenizer."
        )

    def is_removed_and_unused(failure: Failure) -> bool:
        template = files.model.chat_template
        if failure.actual is not None or not template:
            return False
        return failure.input not in template and failure.expected not in files.stop_ids

    claim(
        pair.check,
        files.claim_label_for_folder_or_gguf("added tokens"),
        files.token_to_id,
        base.token_to_id,
        Sweep(tokens.copy),
        explain_id,
        warn=is_removed_and_unused,
    )

    special_tokens = [
        text
        for text in tokens
        if files.vocabulary.ids.get(text, -1) == base.vocabulary.control_tokens.get(text)
    ]
    if files.is_gguf:
        label, read_kind = (
            "still special in the GGUF",
            files.token_to_id.then(files.operation(Files.token_type)),
        )
    elif files.has_tokenizer_json:
        label = "still special"
        read_kind = files.operation(Files.listed_as).using(
            place=ADDED_TOKENS_IN_TOKENIZER_JSON, field="special"
        )
    else:
        return
    claim(
        pair.check,
        label,
        read_kind,
        ["CONTROL", "UNKNOWN"] if files.is_gguf else [True],
        Sweep(lambda: sorted(special_tokens, key=lambda text: base.vocabulary.ids[text] not in used_in_base)),
        lambda failure: (
            f"{failure.input} is a special token in the base model, but not in this model. It will be "
            "printed in answers, and user text that contains it will always encode to it. Mark it as special "
            "again."
        ),
        relation=one_of,
        warn=lambda failure: (
            base.vocabulary.ids[failure.input] not in {*files.added_token_ids_in_prompts, *files.stop_ids}
        ),
    )


@base_rule("base.special")
def test_ordinary_words_stay_ordinary(pair: Comparison) -> None:
    """No ordinary word has become a special token."""
    pair.skip_unless_model_has_tokenizer()
    files, base = pair.files, pair.base
    added, base_vocabulary = files.vocabulary.added, base.vocabulary
    special_effect = "Any word that contains it will be split there, and it will be dropped from answers."

    def is_ordinary_word(id: int) -> bool:
        text = added[id].text
        return base.is_ordinary_token(id) or (
            text not in base_vocabulary.ids and text.replace(" ", "").isalpha()
        )

    def is_special(text: str) -> bool:
        return added[files.vocabulary.ids[text]].special

    def explain(failure: Failure) -> str:
        effect = (
            special_effect if is_special(failure.input) else "Any word that contains it will be split there."
        )
        return (
            f"{failure.input!r} is ordinary text in the base model, but an added token in this model. "
            f"{effect} Remove it from the added tokens, and use a marker that never occurs in ordinary text."
        )

    word_ids = sorted(filter(is_ordinary_word, added), key=lambda id: not added[id].special)
    # A new word that is not special is the normal use of add_tokens.
    words = [added[id].text for id in word_ids if added[id].special or id in base_vocabulary.pieces]
    if files.is_gguf:
        read_kind, expected = files.token_to_id.then(files.operation(Files.token_type)), "NORMAL"
    else:
        place = (
            ADDED_TOKENS_IN_TOKENIZER_JSON if files.has_tokenizer_json else ADDED_TOKENS_IN_TOKENIZER_CONFIG
        )
        read_kind, expected = files.operation(Files.listed_as).using(place=place, field="special"), None
    claim(
        pair.check,
        files.claim_label_for_folder_or_gguf("ordinary words"),
        read_kind,
        expected,
        Sweep(words.copy),
        explain,
        warn=lambda failure: not is_special(failure.input),
    )

    # transformers also makes a token special if it is set as bos_token, eos_token or pad_token.
    for role in ("bos", "eos", "pad"):
        if (id := files.special_token_id(role)) not in (
            None,
            base.special_token_id(role),
        ) and id not in added:
            place = files.special_token_setting_location(role)
            claim(
                pair.check,
                f"{role} is no word by {place}",
                files.read_token_id_setting.after(replace_input_with_constant, value=place),
                [id] if base.is_ordinary_token(id) else [],
                [role],
                lambda failure: (
                    f"The {failure.input} token is set to {base.describe_token(failure.actual)}, which makes "
                    f"that text special. {special_effect} Choose a token that never occurs in ordinary text."
                ),
                relation=relations.is_none_of,
            )
