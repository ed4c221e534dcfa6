"""Signatures of faults in servers. docs/ledger.md describes each one."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any, Literal

import regex

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.harness.claim import is_subsequence
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import SignatureWithVocabulary

ForcedOutputRequest = dict[
    str, Any
]  # the `ids` that the scripted model generates, with `stop` and `max_tokens`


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


@dataclass(frozen=True)
class PromptIncludesWholeCompletion(Signature):
    """A series of requests fails, and one prompt is an earlier prompt plus its whole completion."""

    name = "whole_answer_resent"
    accepted_input_kinds = ("requests",)
    raises: str  # a pattern for the error

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return (
            self.without_trigger(input) != input
            and isinstance(actual, str)
            and bool(re.search(self.raises, actual))
        )

    def without_trigger(self, input: Any) -> Any:
        # "said" is the number of tokens of the completion that are appended to the prompt.
        return [
            request | {"said": 0} if request.get("said") == request["script"]["max_tokens"] else request
            for request in input
        ]


@dataclass(frozen=True)
class DifferentChatTemplate(SignatureWithVocabulary, Signature):
    """The prompt contains the messages, but formatted with a different chat template than the model's."""

    name = "other_frame"
    accepted_input_kinds = ("messages", "text")
    matches_without_shrinking = True
    # The templates that the server may use. Each has a pattern for a `turn` of any role, or patterns keyed by
    # role, and one for the `end` of the prompt. {} stands for a message, and a space for any whitespace.
    frames: Sequence[Mapping[str, str]] = ()

    def __post_init__(self) -> None:
        for template in self.frames:
            _chat_prompt_regex(template, [(role, "a") for role in ("system", "assistant", "user")])

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(expected, list) and isinstance(actual, list)) or actual == expected[1:]:
            return False
        expected_text, text = (
            self.vocabulary.to_bytes(ids).decode(errors="replace") for ids in (expected, actual)
        )
        turns = [("user", input)] if isinstance(input, str) else [(m["role"], m["content"]) for m in input]
        if text == expected_text:
            return False
        if self.frames:
            forms = [(turns, expected_text)]
            if (joined := _joined_across_empty_turns(turns)) != turns:
                words = self.vocabulary.to_bytes([id for id in expected if id not in self.vocabulary.added])
                forms.append((joined, words.decode(errors="replace")))
            return any(
                self._prompt_matches_template(template, *form, text)
                for template in self.frames
                for form in forms
            )
        if not self.vocabulary.added.keys() & actual[1:]:  # an unformatted prompt has only the last message
            turns = turns[-1:]
        return is_subsequence("".join(word for _, content in turns for word in content.split()), text)

    def _prompt_matches_template(
        self, template: Mapping[str, str], turns: list[tuple[str, str]], expected: str, actual: str
    ) -> bool:
        assert self.model
        pattern, actual = _chat_prompt_regex(template, turns), _normalize_nfc_and_spaces(actual)
        # A template may include the BOS token, or start after it.
        found = map(pattern.fullmatch, (actual, actual.removeprefix(self.model.token("bos") or "")))
        added_token_count = len(self.vocabulary.added_tokens_in(turns[-1][1]))
        # A claim may add words to the last message. The expected prompt then has them too.
        return any(
            len(self.vocabulary.added_tokens_in(last_message)) <= added_token_count
            and "".join(last_message.split()) in "".join(_normalize_nfc_and_spaces(expected).split())
            for match in found
            if match and (last_message := match["last"]) is not None
        )


def _joined_across_empty_turns(turns: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Once an empty message is left out, its neighbours may have the same role, and become one message."""
    kept = [turn for turn in turns[:-1] if turn[1]] + turns[-1:]
    return [(role, "\n\n".join(text for _, text in same)) for role, same in groupby(kept, itemgetter(0))]


def _chat_prompt_regex(template: Mapping[str, str], turns: list[tuple[str, str]]) -> Any:
    """Matches the messages in that template. The group `last` is the last one, with any words around it."""
    parts = []
    for number, (role, text) in enumerate(turns, start=1):
        message = regex.escape(_normalize_nfc_and_spaces(text).strip())
        if number == len(turns):
            message = f"(?P<last>.*?{message}.*?)"
        turn = template.get(role, template.get("turn", "")).replace(" ", r"\s*").replace("{role}", role)
        turn = turn.replace("{}", rf"\s*{message}\s*")
        parts.append(f"(?:{turn})" if message else f"(?:{turn})?")  # an empty message may be omitted
    return regex.compile(r"\s*".join(["(?s)", *parts, template.get("end", "").replace(" ", r"\s*"), ""]))


def _normalize_nfc_and_spaces(text: str) -> str:
    """Removes the differences that NFC normalization and SentencePiece's ▁ cause."""
    return unicodedata.normalize("NFC", text).replace("▁", " ")


@dataclass(frozen=True)
class FirstTokenMissing(Signature):
    name = "lacks_first_id"
    accepted_input_kinds = ("messages", "text")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return isinstance(expected, list) and actual == expected[1:]


@dataclass(frozen=True)
class CompletionStartsWithPrompt(Signature):
    """The prompt ends with U+FFFD, and the response repeats it before the model's echo."""

    name = "repeats_prompt"
    accepted_input_kinds = ("text",)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (input.endswith("\ufffd") and isinstance(actual, str) and actual.startswith(input)):
            return False
        return len(actual.removeprefix(input).split()) % 2 == 0  # an echo has two words for each position

    def without_trigger(self, input: Any) -> Any:
        return input.rstrip("\ufffd")


@dataclass(frozen=True)
class BufferedTokensLost(SignatureWithVocabulary, Signature):
    """A server buffers tokens while their text is invalid UTF-8, and loses part of the buffer."""

    name = "held_back"
    accepted_input_kinds = ("ids",)
    which: Literal["last", "any"] = "last"  # only the buffer at the end of the output is lost, or any buffer
    by_lead_byte: bool = False  # it waits for as many bytes as a lead byte announces, whichever bytes follow

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if (
            not (isinstance(expected, str) and isinstance(actual, str))
            or self.without_trigger(input) == input
        ):
            return False
        # A claim may make the model generate a prefix before the input.
        decoded = self.vocabulary.to_bytes(input).decode(errors="replace")
        prefix = expected.removesuffix(decoded) if expected.endswith(decoded) else ""
        must_remain = prefix + self.vocabulary.to_bytes(self.without_trigger(input)).decode(errors="ignore")
        return is_subsequence(must_remain, actual) and is_subsequence(actual.replace("\ufffd", ""), expected)

    def without_trigger(self, input: Any) -> Any:
        flushed: list[int] = []
        buffer: list[int] = []
        for id in input:
            buffer.append(id)
            if not self._server_would_keep_buffering(buffer):
                if self.which == "last" or self.vocabulary.text(buffer) is not None:
                    flushed += buffer
                buffer = []
        return flushed

    def _server_would_keep_buffering(self, buffer: list[int]) -> bool:
        """Invalid text also stays buffered during a run of byte tokens, or a possible stop string."""
        if self.by_lead_byte:
            return bool(
                re.search(
                    rb"(?s)([\xc0-\xf7]|[\xe0-\xf7].|[\xf0-\xf7]..)\Z", self.vocabulary.to_bytes(buffer)
                )
            )
        _, invalid, rest = self.vocabulary.to_bytes(buffer).decode(errors="replace").rpartition("\ufffd")
        if not invalid:
            return False
        if (
            self.vocabulary.token_format == "sentencepiece"
            and len(self.vocabulary.to_bytes(buffer[-1:])) == 1
        ):
            return True
        stop_strings = self.vocabulary.ids if self.which == "any" else ()
        suffixes = [rest[start:] for start in range(len(rest))]
        return not rest or any(stop.startswith(suffix) for stop in stop_strings for suffix in suffixes)


@dataclass(frozen=True)
class DroppedMessage(SignatureWithVocabulary, Signature):
    """The prompt lacks the turns of the messages with this role, and nothing else."""

    name = "dropped_message"
    accepted_input_kinds = ("messages",)
    role: str = "system"
    second_only: bool = False  # only a message that follows a first one of the same role

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without_trigger(input) == input or not (
            isinstance(expected, list) and isinstance(actual, list)
        ):
            return False
        before, after = (
            set(re.findall(r"\w+", self.vocabulary.to_bytes(ids).decode(errors="replace")))
            for ids in (expected, actual)
        )
        dropped = {
            word
            for message in input
            if message not in self.without_trigger(input)
            for word in message["content"].split()
        }
        lost_words = before - after - (set() if self.second_only else {"system", self.role})
        return is_subsequence(actual, expected) and lost_words == dropped

    def without_trigger(self, input: Any) -> Any:
        if not self.second_only:
            return [message for message in input if message["role"] != self.role]
        has_two = [message["role"] for message in input[:2]] == [self.role] * 2
        return [input[0], *input[2:]] if has_two else input


@dataclass(frozen=True)
class RepeatsMostLikelyLetter(SignatureWithVocabulary, Signature):
    """The output is that of plain greedy sampling, so a penalty or a bias had no effect."""

    name = "greedy_letters"
    accepted_input_kinds = ("fields",)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        assert self.model
        letters = map(self.vocabulary.token_text, control_words_of(self.model).die_ids[:1])
        return any(actual == letter * len(expected) for letter in letters)
