"""Signatures for a text that is encoded to the wrong ids. docs/ledger.md describes each one."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from llm_conformance.fixtures.assembled import tokenizer_json
from llm_conformance.fixtures.formats.tables import regex_pre_tokenizer
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import (
    TEXT_INPUT_KINDS,
    SignatureWithVocabulary,
    map_texts_and_ids,
)
from llm_conformance.reports.differences import is_token_id_list


@dataclass(frozen=True)
class SkipsNormalizer(SignatureWithVocabulary, Signature):
    """The output ids encode the original text, although the model's normalizer should have changed it."""

    name = "not_normalized"
    accepted_input_kinds = TEXT_INPUT_KINDS

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (is_token_id_list(expected) and is_token_id_list(actual)):
            return False
        expected_text, actual_text = (self.vocabulary.text(ids) for ids in (expected, actual))
        return (
            actual_text is not None
            and actual_text != expected_text
            and self._apply_model_normalizer(actual_text) == expected_text
        )

    def without_trigger(self, input: Any) -> Any:
        return map_texts_and_ids(input, self._apply_model_normalizer, list)

    def _apply_model_normalizer(self, text: str) -> str:
        assert self.model
        return self.vocabulary.text(oracle_of(self.model).encode(text) or []) or text


@dataclass(frozen=True)
class NewerUnicodeLetters(SignatureWithVocabulary, Signature):
    """Same text, different tokenization, at a letter or digit that the `regex` package knows but the oracle's
    older Unicode tables do not.
    """

    name = "newer_letters"
    accepted_input_kinds = TEXT_INPUT_KINDS

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        are_lists = isinstance(expected, list) and isinstance(actual, list)
        return (
            are_lists
            and self.without_trigger(input) != input
            and self.vocabulary.to_bytes(expected) == self.vocabulary.to_bytes(actual)
        )

    def without_trigger(self, input: Any) -> Any:
        splitter = regex_pre_tokenizer((r"[\p{L}\p{N}]",))

        def keep_if_known(found: Any) -> str:
            return found[0] if len(splitter.pre_tokenize_str(f".{found[0]}")) == 2 else ""

        return map_texts_and_ids(
            input, lambda text: regex.sub(r"(?![\0-\x7f])[\p{L}\p{N}]", keep_if_known, text), list
        )


@dataclass(frozen=True)
class WrongIdsAtPartialCharacters(SignatureWithVocabulary, Signature):
    """The ids are wrong only at tokens that contain part of a multi-byte character."""

    name = "partial_characters"
    accepted_input_kinds = ("text",)
    matches_without_shrinking = True

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (is_token_id_list(expected) and is_token_id_list(actual) and len(expected) == len(actual)):
            return False
        pairs = zip(expected, actual, strict=True)
        return all(
            expected_id == actual_id or self.vocabulary.text([expected_id]) is None
            for expected_id, actual_id in pairs
        )


class SignatureWithMergesOnlyBpe(SignatureWithVocabulary):
    """Base class for signatures that imitate a runtime which reads only the vocabulary and merges."""

    @cached_property
    def _merges_only_bpe(self) -> Any:
        import tokenizers

        file = self.model and tokenizer_json(self.model)
        assert file
        model = tokenizers.Tokenizer.from_file(str(file.path)).model
        model.ignore_merges = False
        return model


@dataclass(frozen=True)
class UsesGpt2PreTokenizer(SignatureWithMergesOnlyBpe, Signature):
    """The ids are those that result from using GPT-2's pre-tokenizer instead of the model's own."""

    name = "gpt2_pre_tokenizer"
    accepted_input_kinds = ("text", "messages")
    matches_without_shrinking = True

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return is_token_id_list(expected) and actual == self._retokenize_with_gpt2_regex(expected)

    def without_trigger(self, input: Any) -> Any:
        return map_texts_and_ids(input, self._without_differently_split_text, list)

    def _retokenize_with_gpt2_regex(self, ids: list[int]) -> list[int]:
        from tokenizers.pre_tokenizers import ByteLevel

        vocabulary, splitter, result = self.vocabulary, ByteLevel(add_prefix_space=False), list[int]()
        matched_first = vocabulary.added.keys() | vocabulary.whitespace_token_ids
        for is_added, run in itertools.groupby(ids, matched_first.__contains__):
            if is_added:
                result += run
            else:
                words = splitter.pre_tokenize_str(vocabulary.to_bytes(run).decode(errors="replace"))
                result += [token.id for word, _ in words for token in self._merges_only_bpe.tokenize(word)]
        return result

    def _without_differently_split_text(self, text: str) -> str:
        """Keeps the tokens that both pre-tokenizers give at the same offset."""

        def with_end_offsets(ids: list[int]) -> list[tuple[int, int]]:
            ends = itertools.accumulate(len(self.vocabulary.to_bytes([id])) for id in ids)
            return list(zip(ends, ids, strict=True))

        assert self.model
        ids = oracle_of(self.model).encode(text) or []
        gpt2_tokens = set(with_end_offsets(self._retokenize_with_gpt2_regex(ids)))
        kept = [id for end, id in with_end_offsets(ids) if (end, id) in gpt2_tokens]
        return text if kept == ids else self.vocabulary.to_bytes(kept).decode(errors="ignore")


@dataclass(frozen=True)
class TokenUnreachableByMerges(SignatureWithMergesOnlyBpe, Signature):
    """The runtime splits a token that no merges produce, and that the oracle emits through ignore_merges."""

    name = "whole_pieces"
    accepted_input_kinds = TEXT_INPUT_KINDS

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        are_lists = isinstance(expected, list) and isinstance(actual, list)
        return are_lists and actual == [
            id for token_id in expected for id in self._retokenize_with_merges_only(token_id)
        ]

    def without_trigger(self, input: Any) -> Any:
        return map_texts_and_ids(input, self._without_unreachable_tokens, list)

    def _retokenize_with_merges_only(self, id: int) -> list[int]:
        if id not in self.vocabulary.pieces:
            return [id]
        return [token.id for token in self._merges_only_bpe.tokenize(self._merges_only_bpe.id_to_token(id))]

    def _without_unreachable_tokens(self, text: str) -> str:
        assert self.model
        ids = oracle_of(self.model).encode(text) or []
        kept = [id for id in ids if self._retokenize_with_merges_only(id) == [id]]
        return text if kept == ids else self.vocabulary.to_bytes(kept).decode(errors="ignore")
