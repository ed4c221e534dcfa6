"""Signatures for faults on texts and id lists. docs/ledger.md describes each one."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import regex

from llm_conformance.fixtures.facts import declared_special_token_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.claim import is_subsequence
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.reports.differences import is_token_id_list

TEXT_INPUT_KINDS = ("text", "texts", "ids", "id lists", "prompt", "messages", "run", "files")


@dataclass(frozen=True, kw_only=True)
class SignatureWithVocabulary:
    """Base class for signatures that need the model's vocabulary."""

    model: Model | None = field(default=None, repr=False)

    def for_model(self, model: Model) -> Self:
        return replace(self, model=model)

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.model
        return vocabulary_of(self.model)

    def compile_token_regex(self, pattern: str) -> Any:
        """Compile a regex in which @special, @added and so on match those tokens of the model."""
        if not regex.search("@(added|special|stripping|pad|config_pad)", pattern):
            return regex.compile(pattern)
        assert self.model
        added = self.vocabulary.added
        pads, ends = declared_special_token_ids(self.model, "pad"), self.model.text_config.get("eos_token_id")
        groups: dict[str, Any] = {
            "added": list(added),
            "special": [id for id, token in added.items() if token.special],
            "stripping": [id for id, token in added.items() if token.strips_adjacent_whitespace],
            "pad": pads or declared_special_token_ids(self.model, "eos"),
            "config_pad": pads or (ends[:1] if isinstance(ends, list) else [ends]),
        }
        for name, ids in groups.items():
            texts = [regex.escape(added[id].text) for id in ids if id in added]
            pattern = pattern.replace(f"@{name}", f"(?:{'|'.join(texts) or '(?!)'})")
        return regex.compile(pattern)

    def remove_regex_matches(self, value: Any, pattern: Any) -> Any:
        """Remove a pattern from every text in `value`, and the tokens that overlap it from every id list."""

        def remove_from_ids(ids: list[int]) -> list[int]:
            pieces = [self.vocabulary.to_bytes([id]) for id in ids]
            text = b"".join(pieces).decode(errors="surrogateescape")
            found = pattern.finditer(text)
            spans = [
                [len(text[:index].encode(errors="surrogateescape")) for index in match.span()]
                for match in found
            ]
            ends = itertools.accumulate(map(len, pieces))
            return [
                id
                for id, piece, end in zip(ids, pieces, ends, strict=True)
                if not any(start < end and end - len(piece) < stop for start, stop in spans)
            ]

        return map_texts_and_ids(value, lambda text: pattern.sub("", text), remove_from_ids)


@dataclass(frozen=True, kw_only=True)
class OutputDifferenceConstraint(SignatureWithVocabulary):
    """Optional keys that say how the output differs from the expected one. An exception matches none."""

    differs_in: str | None = None  # both decode to the same text once this regex is deleted from each
    # The output only adds or only drops characters. "repeats" adds only ones from the expected text.
    only: Literal["", "adds", "repeats", "drops"] = ""
    swaps: Sequence[int] = ()  # [expected id, the id that the output has instead]

    @cached_property
    def _ignored_text_regex(self) -> Any:
        return self.compile_token_regex(self.differs_in or "")

    def allows_difference(self, expected: Any, actual: Any) -> bool:
        if self.swaps:
            return _is_id_swapped(expected, actual, *self.swaps)
        if self.differs_in is None and not self.only:
            return True
        expected_text, actual_text = (self._output_as_text(value) for value in (expected, actual))
        if expected_text is None or actual_text is None or type(expected) is not type(actual):
            return False
        if self.only == "drops" and not is_subsequence(actual_text, expected_text):
            return False
        if self.only not in ("", "drops") and not is_subsequence(expected_text, actual_text):
            return False
        if self.only == "repeats" and not set(actual_text) <= set(expected_text):
            return False
        if self.differs_in is None:
            return True
        return self._ignored_text_regex.sub("", expected_text) == self._ignored_text_regex.sub(
            "", actual_text
        )

    def _output_as_text(self, value: Any) -> str | None:
        if is_token_id_list(value):
            value = self.vocabulary.to_bytes(value).decode(errors="replace")
        elif isinstance(value, list) and len(value) == 2:  # a server's text and finish_reason
            value = value[0]
        if not isinstance(value, str):
            return None
        # Runtimes differ in how many U+FFFD they give for invalid bytes, and in the prefix space.
        value = value.replace("\ufffd", "")
        return value.lstrip(" ") if self.vocabulary.adds_prefix_space else value


@dataclass(frozen=True)
class FailureMatchesRegexes(OutputDifferenceConstraint, Signature):
    """Each given regex is found in that part of the finding. Values other than text are matched as JSON."""

    name = "shows"
    input: str = ""
    expected: str = ""
    actual: str = ""

    def __post_init__(self) -> None:
        for pattern in (self.input, self.expected, self.actual, self.differs_in or ""):
            regex.compile(pattern)
        if not (self.input or self.expected or self.actual):
            raise ValueError(
                "a `shows` ledger signature needs a pattern for input, expected or actual, to match failures "
                "against"
            )

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        found = (
            _regex_matches_value(self.input, input)
            and _regex_matches_value(self.expected, expected)
            and _regex_matches_value(self.actual, actual)
        )
        return found and self.allows_difference(expected, actual)


@dataclass(frozen=True)
class InputContainsText(OutputDifferenceConstraint, Signature):
    """The input, decoded if it is ids, contains `pattern`, and the output matches the regex `actual`."""

    name = "text"
    accepted_input_kinds = TEXT_INPUT_KINDS
    pattern: str
    actual: str = ""
    keeps_rest: bool = False  # for id inputs: the ordinary tokens outside the pattern are in the output

    def __post_init__(self) -> None:
        regex.compile(self.pattern), regex.compile(self.actual), regex.compile(self.differs_in or "")

    @cached_property
    def _trigger_regex(self) -> Any:
        return self.compile_token_regex(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        rest = self.without_trigger(input)
        if self.keeps_rest and is_token_id_list(rest):
            kept = self.vocabulary.to_bytes(id for id in rest if id not in self.vocabulary.added)
            if not is_subsequence(kept.decode(errors="ignore").strip(), self._output_as_text(actual) or ""):
                return False
        return (
            rest != input
            and _regex_matches_value(self.actual, actual)
            and self.allows_difference(expected, actual)
        )

    def without_trigger(self, input: Any) -> Any:
        return self.remove_regex_matches(input, self._trigger_regex)


@dataclass(frozen=True)
class OutputReplacesText(SignatureWithVocabulary, Signature):
    """The output is the expected text with `pattern` replaced by `to`."""

    name = "rewrites"
    accepted_input_kinds = TEXT_INPUT_KINDS
    pattern: str
    to: str = ""

    def __post_init__(self) -> None:
        regex.compile(self.pattern)

    @cached_property
    def _trigger_regex(self) -> Any:
        return self.compile_token_regex(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (
            isinstance(expected, str) and isinstance(actual, str) and self._trigger_regex.search(expected)
        ):
            return False
        # Runtimes differ in prefix spaces, and in how many U+FFFD they give for invalid bytes.
        ignored_characters = str.maketrans("", "", " \ufffd")
        # A pattern such as @pad can match several tokens, of which the runtime uses only one.
        texts = {found[0] for found in self._trigger_regex.finditer(expected)}
        rewritten = [
            self._trigger_regex.sub(self.to, expected),
            *(expected.replace(text, self.to) for text in texts),
        ]
        return actual.translate(ignored_characters) in [
            text.translate(ignored_characters) for text in rewritten
        ]

    def without_trigger(self, input: Any) -> Any:
        return self.remove_regex_matches(input, self._trigger_regex)


@dataclass(frozen=True)
class KeepsWhitespaceAfterRstripToken(SignatureWithVocabulary, Signature):
    """The output differs only by keeping whitespace after a token that should strip it (rstrip)."""

    name = "keeps_whitespace"
    accepted_input_kinds = TEXT_INPUT_KINDS

    @cached_property
    def _trigger_regex(self) -> Any:
        return self.compile_token_regex(r"(?<=@stripping)\s+")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if type(expected) is not type(actual):  # an exception
            return False
        texts = [
            self.vocabulary.text(value) if isinstance(value, list) else value for value in (expected, actual)
        ]
        if not all(isinstance(text, str) for text in texts) or texts[0] == texts[1]:
            return False
        expected_text, actual_text = (self._trigger_regex.sub("", text).lstrip(" ") for text in texts)
        return expected_text == actual_text and bool(self._trigger_regex.search(texts[1]))

    def without_trigger(self, input: Any) -> Any:
        return self._trigger_regex.sub("", input) if isinstance(input, str) else input


@dataclass(frozen=True)
class InputContainsTokenId(OutputDifferenceConstraint, Signature):
    """The input contains one of the given ids, and the output matches the regex `actual`."""

    name = "ids"
    accepted_input_kinds = ("ids", "id lists", "prompt", "penalty", "files")
    actual: str = ""
    ranges: list[list[int]] = field(default_factory=list)  # inclusive
    which: Literal["", "no token", "part of a character"] = ""

    def __post_init__(self) -> None:
        regex.compile(self.actual), regex.compile(self.differs_in or "")
        if self.which not in ("", "no token", "part of a character"):
            raise ValueError('`which` must be "no token" or "part of a character"')
        if not (self.ranges or self.which) or any(len(bounds) != 2 for bounds in self.ranges):
            raise ValueError(
                "an `ids` ledger signature needs `which`, or `ranges` as a list of [first, last] token id "
                "pairs"
            )

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return (
            self.without_trigger(input) != input
            and _regex_matches_value(self.actual, actual)
            and self.allows_difference(expected, actual)
        )

    def without_trigger(self, input: Any) -> Any:
        return map_texts_and_ids(
            input, str, lambda ids: [id for id in ids if not self._id_triggers_fault(id)]
        )

    def _id_triggers_fault(self, id: int) -> bool:
        if self.which == "no token":
            return id not in self.vocabulary.pieces and id not in self.vocabulary.added
        if self.which == "part of a character":
            return id in self.vocabulary.pieces and id not in self.vocabulary.utf8_tokens
        return any(first <= id <= last for first, last in self.ranges)


def _is_id_swapped(expected: Any, actual: Any, right_id: int, wrong_id: int) -> bool:
    ids, actual_ids = ([value] if type(value) is int else value for value in (expected, actual))
    if not (isinstance(ids, list) and isinstance(actual_ids, list)):
        return False
    # A claim may filter the output down to certain ids, which then removes the wrong id altogether.
    return actual_ids in (
        [wrong_id if id == right_id else id for id in ids],
        [id for id in ids if id != right_id],
    )


def _regex_matches_value(pattern: str, value: Any) -> bool:
    return regex.search(pattern, value if isinstance(value, str) else json.dumps(value)) is not None


def map_texts_and_ids(
    value: Any, on_text: Callable[[str], str], on_ids: Callable[[list[int]], list[int]]
) -> Any:
    if isinstance(value, str):
        return on_text(value)
    if isinstance(value, dict):
        return value | {
            key: map_texts_and_ids(value[key], on_text, on_ids)
            for key in value.keys() & {"content", "pattern", "prompt"}
        }
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return on_ids(value)
    return [map_texts_and_ids(item, on_text, on_ids) for item in value] if isinstance(value, list) else value
