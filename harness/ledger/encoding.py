"""Recognises a known fault of a runtime's `encode` when it shows up in another call that tokenizes text.

A fault in `encode` also affects a server's prompt, a chat's ids and token counts. Such a failure is
attributed to the known fault if `encode` gives the same wrong result on the same text, and known faults
explain everything that `encode` gets wrong on that text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.workers.pipeline import Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.differences import is_token_id_list

ENCODE_PROPERTY_ID = "agreement.encode"  # the property whose ledger entries are faults of `encode`
# Suites and properties whose results depend on tokenizing a text.
PROPERTIES_THAT_TOKENIZE_TEXT = ("chat", "serve", "tools", "roundtrip.long_runs")


@dataclass(frozen=True, eq=False)
class EncodingFault(Signature):
    """Wraps the signature of an `encode` fault, for use in a property that its ledger entry does not list."""

    accepted_input_kinds = ("text", "messages", "conversation", "run")
    needs_full_reference_output = matches_without_shrinking = True
    signature: Signature
    ways: str  # the entry's regex for pipeline names
    encoder: "RuntimeTokenizerEncode"

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self in self.encoder.known_faults_explaining_failure(input, expected, actual):
            return True
        # SentencePiece decodes U+2581 as a space, so a prompt that contained it cannot be recovered from its
        # ids and passed to `encode`. Fall back to the entry's own signature.
        if not (isinstance(input, str | list) and "▁" in str(input) and isinstance(expected, list)):
            return False
        return self in self.encoder.known_encode_faults and any(
            self.signature.matches(input, ids, actual)
            for ids in filter(is_token_id_list, [expected, *expected])
        )

    def without_trigger(self, input: Any) -> Any:
        has_text = isinstance(input, str | list)
        return (
            self.signature.without_trigger(input)
            if has_text and self in self.encoder.known_encode_faults
            else input
        )


@dataclass(frozen=True, eq=False)
class BackendEncodingFault(Signature):
    """Wraps the signature of an `encode` fault in a gateway's backend, whose `encode` we cannot call."""

    accepted_input_kinds = ("text", "messages")
    needs_full_reference_output = True
    signature: Signature

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        valid = filter(is_token_id_list, [expected, *expected]) if isinstance(expected, list) else []
        return any(self.signature.matches(input, ids, actual) for ids in valid)

    def without_trigger(self, input: Any) -> Any:
        return self.signature.without_trigger(input)


class RuntimeTokenizerEncode:
    """A runtime's `encode` for one model. It is loaded only when a failure needs explaining."""

    def __init__(self, runtime: Runtime, model: Model) -> None:
        self._runtime, self._model = runtime, model
        self._ledger_faults: list[EncodingFault] = []
        self._encoded: dict[str, tuple[Any, Any]] = {}

    def add(self, signature: Signature, ways: str) -> EncodingFault:
        self._ledger_faults.append(EncodingFault(signature.for_model(self._model), ways, self))
        return self._ledger_faults[-1]

    @cached_property
    def known_encode_faults(self) -> list[EncodingFault]:
        """The known faults of the runtime's main `encode`, as opposed to its other encoding calls."""
        try:
            return [
                fault for fault in self._ledger_faults if re.search(fault.ways, self._encode_pipeline.name)
            ]
        except (Unsupported, CannotJudge, LoadFailed):
            return []

    def known_faults_explaining_failure(self, input: Any, expected: Any, actual: Any) -> set[EncodingFault]:
        """The known faults that together explain a failure. Empty if anything else is also wrong."""
        if not self.known_encode_faults:
            return set()
        for text in self._texts_with_same_failure(input, expected, actual):
            if found := self._known_faults_triggered_by_text(text, self.known_encode_faults):
                return found
        return set()

    @cached_property
    def _encode_pipeline(self) -> Pipeline:
        return self._runtime.open(self._model, Tokenizer).operation(Tokenizer.encode, adds=False, parses=True)

    def _expected_and_actual_ids(self, text: str) -> tuple[Any, Any]:
        if text not in self._encoded:
            self._encoded[text] = oracle_of(self._model).encode(text), self._encode_pipeline(text)
        return self._encoded[text]

    def _texts_with_same_failure(self, input: Any, expected: Any, actual: Any) -> Iterator[str]:
        """The texts that the failing call may have tokenized, and on which `encode` gives the same result."""
        if isinstance(expected, dict) and "prompts" in expected and isinstance(actual, int):
            for text in expected["prompts"]:
                expected_ids, actual_ids = self._expected_and_actual_ids(text)
                if (
                    expected_ids
                    and is_token_id_list(actual_ids)
                    and actual - len(actual_ids) + len(expected_ids) in expected["lengths"]
                ):
                    yield text
        elif isinstance(expected, dict) and "sha256" in expected and isinstance(actual, dict):
            text = input["pattern"] * input["times"]
            expected_ids, actual_ids = self._expected_and_actual_ids(text)
            if (
                expected_ids
                and is_token_id_list(actual_ids)
                and (len(expected_ids), len(actual_ids)) == (expected["length"], actual["length"])
            ):
                yield text
        else:
            for text, actual_ids in self._recover_prompt_texts_from_ids(expected, actual):
                if self._expected_and_actual_ids(text)[1] == actual_ids:
                    yield text

    def _recover_prompt_texts_from_ids(self, expected: Any, actual: Any) -> Iterator[tuple[str, list[int]]]:
        """Each text that encodes to the expected ids, paired with the actual ids. A BOS may be skipped."""
        if not (isinstance(expected, list) and is_token_id_list(actual)):
            return
        for ids, start in product(filter(is_token_id_list, [expected, *expected]), (0, 1)):
            expected_ids, actual_ids = ids[start:], actual[start:]
            if ids[:start] == actual[:start]:
                # Text that the oracle normalizes or strips survives only in the actual ids.
                for text in dict.fromkeys(
                    [
                        *self._texts_that_may_encode_to(expected_ids),
                        *self._texts_that_may_encode_to(actual_ids),
                    ]
                ):
                    if oracle_of(self._model).encode(text) == expected_ids:
                        yield text, actual_ids

    def _texts_that_may_encode_to(self, ids: list[int]) -> list[str]:
        """A space at the start or after an added token may have been inserted by the tokenizer."""
        vocabulary = vocabulary_of(self._model)
        text = vocabulary.to_bytes(ids).decode(errors="replace")
        if not vocabulary.adds_prefix_space:
            return [text]
        without_any = re.sub(rf"(\A|{vocabulary.added_token_regex.pattern}) ", r"\1", text)
        return [without_any, text.removeprefix(" "), text]

    def _known_faults_triggered_by_text(
        self, text: str, candidates: list[EncodingFault]
    ) -> set[EncodingFault] | None:
        """The known faults of `encode` on this text, or None if it also has an unknown one."""
        expected_ids, actual_ids = self._expected_and_actual_ids(text)
        if expected_ids == actual_ids:
            return set()
        if not (is_token_id_list(expected_ids) and is_token_id_list(actual_ids)):
            return None
        for fault in candidates:
            matches = fault.signature.matches(text, expected_ids, actual_ids)
            cleaned = fault.signature.without_trigger(text)
            if matches and (fault.signature.matches_without_shrinking or cleaned == text):
                return {fault}
            others = [other for other in candidates if other is not fault]
            other_faults = None if cleaned == text else self._known_faults_triggered_by_text(cleaned, others)
            if matches and other_faults is not None:
                return other_faults | {fault}
            if other_faults:  # two faults together match neither signature until one trigger is removed
                return other_faults
        return None
