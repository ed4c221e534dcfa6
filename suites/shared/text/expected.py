"""The results that a tokenizer should give. Each function is cached, so all runtimes share its results."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle, oracle_of
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Loaded, NotJudged, memoize_with_disk_cache_key
from llm_conformance.suites.shared.text.texts import added_token_texts

ExpectedValueFunction = Callable[[Any], Any]
SKIP_WITHOUT_REFERENCE_RESULT = NotJudged(
    "no-oracle", "the model's tokenizer file does not determine the correct result"
)
SKIP_AMBIGUOUS_ADDED_TOKEN = NotJudged(
    "disputed-token",
    "this text is skipped, because runtimes may legitimately differ in how they encode an added token in it",
)


def reference_tokenizer_or_none(model: Model) -> Oracle | None:
    try:
        return oracle_of(model)
    except Unsupported:
        return None


def pad_id_or_substitute(tokenizer: Loaded, vocabulary: Vocabulary) -> int:
    """The runtime's pad id, or else that of any added token."""
    runtime_pads = [pad_id("pad") for pad_id in tokenizer.operations(Tokenizer.pad_id)]
    for id in [*runtime_pads, *vocabulary.added]:
        if isinstance(id, int):
            return id
    raise Unsupported("padding is not tested, since the vocabulary has no token to pad with")


def has_one_correct_encoding(vocabulary: Vocabulary, text: str, parses: bool | None) -> bool:
    """Whether all runtimes must give the same ids for this text.

    `parses` says whether special tokens are parsed. If it is None, only text without added tokens qualifies.
    """
    found = vocabulary.added_tokens_in(text)
    if parses is None:
        return not found
    # With parsing off, runtimes differ on whether non-special added tokens are still matched.
    return all(
        token.text in (added_token_texts(vocabulary) if parses else vocabulary.control_tokens)
        for token in found
    )


def _skip_if_no_reference_result(value: Any) -> Any:
    return SKIP_WITHOUT_REFERENCE_RESULT if value is None else value


@memoize_with_disk_cache_key
def expected_encoding(oracle: Oracle, parses: bool | None = None) -> ExpectedValueFunction:
    vocabulary = oracle.vocabulary
    missing_bytes = (
        set(range(256)) - vocabulary.token_id_by_byte.keys()
        if vocabulary.token_format == "byte-level"
        else set()
    )

    def expected(text: str) -> Any:
        if not has_one_correct_encoding(vocabulary, text, parses):
            return SKIP_AMBIGUOUS_ADDED_TOKEN
        # When a byte with no token is dropped, runtimes differ on whether its neighbours can merge.
        if missing_bytes and not missing_bytes.isdisjoint(text.encode()):
            return NotJudged(
                "byte-without-token",
                "this text is skipped, because it contains a byte that has no token in the vocabulary",
            )
        return _skip_if_no_reference_result(oracle.encode(text, parse=bool(parses)))

    return expected


@cache
def expected_decoded_text(oracle: Oracle, skip: bool = False) -> ExpectedValueFunction:
    def expected(ids: list[int]) -> Any:
        return (
            SKIP_WITHOUT_REFERENCE_RESULT
            if oracle.vocabulary.text(ids) is None
            else _skip_if_no_reference_result(oracle.decode(ids, skip))
        )

    return expected


@cache
def expected_text_from_token_bytes(vocabulary: Vocabulary) -> ExpectedValueFunction:
    """Expects the tokens' bytes, joined. This needs no oracle. None means that any text is accepted."""

    def expected(ids: list[int]) -> str | None:
        if vocabulary.token_format == "other" or vocabulary.unknown_id in ids:
            return None
        if vocabulary.token_format == "sentencepiece" and len(ids) > 1:
            return vocabulary.text(ids)  # one invalid byte may invalidate its whole run of byte tokens
        return vocabulary.to_bytes(ids).decode(errors="replace")

    return expected


@cache
def expected_roundtrip(
    model: Model, parses: bool | None = None, with_bos_eos: bool = False
) -> ExpectedValueFunction:
    """Expects decode(encode(text)) to be the text, apart from changes that the model's files require."""
    vocabulary, oracle = vocabulary_of(model), reference_tokenizer_or_none(model)
    before, after = declared_bos_eos(model) if with_bos_eos else ([], [])

    def expected(text: str) -> Any:
        if not has_one_correct_encoding(vocabulary, text, parses):
            return SKIP_AMBIGUOUS_ADDED_TOKEN
        if not vocabulary.reasons_roundtrip_is_lossy:
            return f"{vocabulary.text(before)}{text}{vocabulary.text(after)}"
        if oracle:
            ids = oracle.encode(text, parse=bool(parses))
            if ids is None or vocabulary.unknown_id in ids:  # runtimes decode the unknown token differently
                return SKIP_WITHOUT_REFERENCE_RESULT
            return _skip_if_no_reference_result(oracle.decode(before + ids + after))
        return (
            text
            if not with_bos_eos and _certainly_roundtrips(vocabulary, text)
            else SKIP_WITHOUT_REFERENCE_RESULT
        )

    return expected


def _certainly_roundtrips(vocabulary: Vocabulary, text: str) -> bool:
    """Whether nothing in `reasons_roundtrip_is_lossy` can affect this text. Used when there is no oracle."""
    if (
        vocabulary.normalizes
        or vocabulary.token_format == "other"
        or vocabulary.added_tokens_in(text)
        or "▁" in text
    ):
        return False
    return all(byte in vocabulary.token_id_by_byte for byte in text.encode())


@cache
def declared_bos_eos(model: Model) -> tuple[list[int], list[int]]:
    """The ids added before and after each text. Raises Unsupported if the files are silent or disagree."""
    vocabulary, oracle = vocabulary_of(model), reference_tokenizer_or_none(model)
    from_oracle = oracle.added_bos_eos() if oracle else None
    add_flags = {
        role: model.setting(f"tokenizer.ggml.add_{role}_token")
        if model.is_gguf_only
        else model.tokenizer_config.get(f"add_{role}_token")
        for role in ("bos", "eos")
    }
    if from_oracle is None and add_flags["bos"] is None:
        raise Unsupported("the model's files do not say whether BOS is added")
    sides = []
    for side, (role, declared) in enumerate(add_flags.items()):
        id = vocabulary.ids.get(model.token(role) or "")
        if from_oracle:
            ids = from_oracle[side]
        elif declared and id is not None:
            ids = [id]
        else:
            ids = []
        if declared is not None and declared != bool(ids):
            raise Unsupported(
                f"the model's files disagree on whether {role.upper()} is added; run with --runtime files "
                "for details"
            )
        sides.append(ids)
    return sides[0], sides[1]
