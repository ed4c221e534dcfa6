"""Signatures of faults in servers. docs/ledger.md describes each one."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

import regex

from llm_conformance.fixtures.scripted.control_words import control_words_of
from llm_conformance.harness.claim import is_subsequence
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import SignatureWithVocabulary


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
