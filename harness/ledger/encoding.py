"""Recognises a listed fault of a runtime's tokenizer in every other call that tokenizes a text.

A server's prompt, a chat's ids and a count of tokens all go wrong where `encode` does. Such a failure is
that known fault if the runtime's own `encode` gives the same wrong result on the same text, and if listed
faults explain all that `encode` gets wrong there.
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
from llm_conformance.reports.parting import is_ids

ENCODING = "agreement.encode"  # the property whose entries are faults of `encode`
# Suites and properties with claims that tokenize a text on the way to their result.
TOKENIZING = ("chat", "serve", "tools", "roundtrip.long_runs")


@dataclass(frozen=True, eq=False)
class EncodingFault(Signature):
    """Stands for the signature of a fault of `encode`, in a property that its entry does not name."""

    kinds = ("text", "messages", "conversation", "run")
    raw = exact = True
    signature: Signature
    ways: str
    encoder: "Encoder"

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self in self.encoder.faults_behind(input, expected, actual):
            return True
        # SentencePiece decodes its space mark as a space, so a prompt that held one cannot be recovered from
        # its ids and given to `encode`. The entry's own signature then decides.
        if not (isinstance(input, str | list) and "▁" in str(input) and isinstance(expected, list)):
            return False
        return self in self.encoder.faults and any(
            self.signature.matches(input, ids, actual) for ids in filter(is_ids, [expected, *expected])
        )

    def without(self, input: Any) -> Any:
        has_text = isinstance(input, str | list)
        return self.signature.without(input) if has_text and self in self.encoder.faults else input


class Encoder:
    """A runtime's `encode` on one model. It is not loaded until some failure is asked about."""

    def __init__(self, runtime: Runtime, model: Model) -> None:
        self._runtime, self._model = runtime, model
        self._listed: list[EncodingFault] = []
        self._encoded: dict[str, tuple[Any, Any]] = {}

    def add(self, signature: Signature, ways: str) -> EncodingFault:
        self._listed.append(EncodingFault(signature.for_model(self._model), ways, self))
        return self._listed[-1]

    @cached_property
    def faults(self) -> list[EncodingFault]:
        """Those of the main `encode`, and not of some other way to tokenize."""
        try:
            return [fault for fault in self._listed if re.search(fault.ways, self._encode.name)]
        except (Unsupported, CannotJudge, LoadFailed):
            return []

    def faults_behind(self, input: Any, expected: Any, actual: Any) -> set[EncodingFault]:
        """The listed faults that together explain a failure. Empty if anything else is wrong too."""
        for text in self._texts_that_fail_alike(input, expected, actual) if self.faults else []:
            if found := self._faults_in(text, self.faults):
                return found
        return set()

    @cached_property
    def _encode(self) -> Pipeline:
        return self._runtime.open(self._model, Tokenizer).operation(Tokenizer.encode, adds=False, parses=True)

    def _both(self, text: str) -> tuple[Any, Any]:
        """The oracle's ids and the runtime's."""
        if text not in self._encoded:
            self._encoded[text] = oracle_of(self._model).encode(text), self._encode(text)
        return self._encoded[text]

    def _texts_that_fail_alike(self, input: Any, expected: Any, actual: Any) -> Iterator[str]:
        """The texts that the failing call may have tokenized, and on which `encode` gives its result."""
        if isinstance(expected, dict) and "prompts" in expected and isinstance(actual, int):
            for text in expected["prompts"]:
                right, got = self._both(text)
                if right and is_ids(got) and actual - len(got) + len(right) in expected["lengths"]:
                    yield text
        elif isinstance(expected, dict) and "sha256" in expected and isinstance(actual, dict):
            right, got = self._both(text := input["pattern"] * input["times"])
            if right and is_ids(got) and (len(right), len(got)) == (expected["length"], actual["length"]):
                yield text
        else:
            yield from (
                text for text, _, got in self._prompts(expected, actual) if self._both(text)[1] == got
            )

    def _prompts(self, expected: Any, actual: Any) -> Iterator[tuple[str, list[int], list[int]]]:
        """Each text that has the expected ids, with those and the actual ones. A BOS may be no part of it."""
        if not (isinstance(expected, list) and is_ids(actual)):
            return
        for ids, start in product(filter(is_ids, [expected, *expected]), (0, 1)):
            right, got = ids[start:], actual[start:]
            if ids[:start] == actual[:start]:
                # What the oracle normalizes or strips is left only in the actual ids.
                for text in dict.fromkeys([*self._decodings(right), *self._decodings(got)]):
                    if oracle_of(self._model).encode(text) == right:
                        yield text, right, got

    def _decodings(self, ids: list[int]) -> list[str]:
        """A space at the start, or after an added token, may have been put there by the tokenizer."""
        vocabulary = vocabulary_of(self._model)
        text = vocabulary.spell(ids).decode(errors="replace")
        if not vocabulary.dummy_space:
            return [text]
        without_any = re.sub(rf"(\A|{vocabulary.added_pattern.pattern}) ", r"\1", text)
        return [without_any, text.removeprefix(" "), text]

    def _faults_in(self, text: str, candidates: list[EncodingFault]) -> set[EncodingFault] | None:
        """The listed faults of `encode` on this text, or None if it has another there too."""
        right, got = self._both(text)
        if right == got:
            return set()
        for fault in candidates if is_ids(right) and is_ids(got) else []:
            matches, cleaned = fault.signature.matches(text, right, got), fault.signature.without(text)
            if matches and (fault.signature.exact or cleaned == text):
                return {fault}
            others = [each for each in candidates if each is not fault]
            rest = None if cleaned == text else self._faults_in(cleaned, others)
            if matches and rest is not None:
                return rest | {fault}
            if rest:  # two faults at once fit neither signature, until the trigger of one is taken out
                return rest
        return None
