"""Signatures of faults in how servers handle stop strings. docs/ledger.md describes each one."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.claim import is_subsequence
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import SignatureWithVocabulary

# The `ids` that the scripted model generates, with `stop` and `max_tokens`.
ForcedOutputRequest = dict[str, Any]


@dataclass(frozen=True)
class StopStringSignature(SignatureWithVocabulary, Signature):
    """The base class for faults that one of a request's stop strings triggers."""

    accepted_input_kinds = ("script",)
    needs_full_reference_output = True

    def explains_wrong_completion(
        self, script: ForcedOutputRequest, stop: str, expected: str, actual: str
    ) -> bool:
        raise NotImplementedError

    def stop_string_triggers_fault(self, script: ForcedOutputRequest, stop: str) -> bool:
        return stop in self.generated_text(script)

    def generated_text(self, script: ForcedOutputRequest, token_count: int | None = None) -> str:
        """The text of the first tokens, by default up to max_tokens. It ends at the first special token."""
        ids = script["ids"][: script["max_tokens"] if token_count is None else token_count]
        ordinary_ids = list(takewhile(self.vocabulary.pieces.__contains__, ids))
        return self.vocabulary.to_bytes(ordinary_ids).decode(errors="ignore")

    def text_after_each_token(self, script: ForcedOutputRequest) -> list[str]:
        return [self.generated_text(script, count) for count in range(script["max_tokens"] + 1)]

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(actual, list) and isinstance(expected, list) and isinstance(actual[0], str)):
            return False
        return any(
            self.explains_wrong_completion(input, stop, text, actual[0])
            for stop in _stop_strings(input)
            for text, _ in expected
        )

    def without_trigger(self, input: Any) -> Any:
        harmless = [stop for stop in _stop_strings(input) if not self.stop_string_triggers_fault(input, stop)]
        return input if harmless == _stop_strings(input) else input | {"stop": harmless}


def _stop_strings(script: ForcedOutputRequest) -> list[str]:
    return [script["stop"]] if isinstance(script["stop"], str) else script["stop"]


@dataclass(frozen=True)
class StopStringNotRemoved(StopStringSignature):
    """The response runs to the end of the token in which the stop string ends."""

    name = "stop_kept"
    stripped: bool = False  # a parser then removes the whitespace at its end

    def explains_wrong_completion(
        self, script: ForcedOutputRequest, stop: str, expected: str, actual: str
    ) -> bool:
        with_stop = (text for text in self.text_after_each_token(script) if text.startswith(expected + stop))
        kept = next(with_stop, None)
        return actual.rstrip("\ufffd") == (kept.rstrip() if kept and self.stripped else kept)


class StopStringMatchedAsTokens(StopStringSignature):
    """A stop string is missed unless the model generates exactly the tokens that it encodes to."""

    name = "stop_as_tokens"

    def explains_wrong_completion(
        self, script: ForcedOutputRequest, stop: str, expected: str, actual: str
    ) -> bool:
        only_generated_text = is_subsequence(actual.rstrip("\ufffd"), self.generated_text(script))
        # SentencePiece encodes a stop string with a space before it, and that space is then removed too.
        lacks_space = expected == f"{actual} " and self.vocabulary.token_format == "sentencepiece"
        return (
            only_generated_text
            and (actual.startswith(expected) or lacks_space)
            and self.stop_string_triggers_fault(script, stop)
        )

    def stop_string_triggers_fault(self, script: ForcedOutputRequest, stop: str) -> bool:
        assert self.model
        ids, text, stop_ids = (
            script["ids"],
            self.generated_text(script),
            oracle_of(self.model).encode(stop) or [],
        )
        token_matches = [index for index in range(len(ids)) if ids[index : index + len(stop_ids)] == stop_ids]
        offsets = [len(self.generated_text(script, index)) for index in token_matches]
        return stop in text and text.index(stop) not in offsets


class PartialStopStringLost(StopStringSignature):
    """Text that was buffered as the possible start of a stop string is never sent."""

    name = "stop_start_lost"

    def explains_wrong_completion(
        self, script: ForcedOutputRequest, stop: str, expected: str, actual: str
    ) -> bool:
        # A server may buffer whole tokens, for as long as the text ends with the start of any stop string.
        texts, stop_strings = self.text_after_each_token(script), _stop_strings(script)
        buffered = [
            text for text in texts if any(_ends_with_prefix_of(text, other) for other in stop_strings)
        ]
        last_flushed = [text for text in texts if expected.startswith(text) and text not in buffered][-1]
        if actual == expected or not expected.startswith(actual):
            return False
        lost = expected[len(actual) :].rstrip("\ufffd")
        # One possible start may overlap the next, so that the buffer is never emptied.
        stays_buffered = all(
            any(_ends_with_prefix_of(lost[: end + 1], other) for other in stop_strings)
            for end in range(len(lost))
        )
        is_buffer = stays_buffered or actual == last_flushed
        return stop.startswith(lost) or (is_buffer and _ends_with_prefix_of(expected, stop))

    def stop_string_triggers_fault(self, script: ForcedOutputRequest, stop: str) -> bool:
        return _ends_with_prefix_of(self.generated_text(script), stop)


def _ends_with_prefix_of(text: str, stop: str) -> bool:
    return any(text.endswith(stop[:length]) for length in range(1, len(stop)))


class SpaceAfterNewlineLost(StopStringSignature):
    """The space after a newline is lost. A stop string may then be deleted without ending the response."""

    name = "indent_lost"

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        text = self.generated_text(input)
        if "\n " not in text or not (isinstance(actual, list) and isinstance(expected, list) and actual):
            return False
        completions = [each for each, _ in expected] + [
            text.replace(stop, "") for stop in _stop_strings(input)
        ]
        return any(actual[0] == each.replace("\n ", "\n") != each for each in completions)

    def without_trigger(self, input: Any) -> Any:
        return input | {"ids": [id for id in input["ids"] if b"\n" not in self.vocabulary.to_bytes([id])]}


class NonListStopIgnored(StopStringSignature):
    """`stop` is ignored if it is a string instead of a list."""

    name = "stop_as_string"

    def explains_wrong_completion(
        self, script: ForcedOutputRequest, stop: str, expected: str, actual: str
    ) -> bool:
        return script["stop"] == stop and actual == self.generated_text(script)

    def without_trigger(self, input: Any) -> Any:
        return input | {"stop": _stop_strings(input)}
