"""Signatures for faults on texts and id lists. docs/ledger.md describes each."""

import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import regex

from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.vocabulary import Vocabulary, vocabulary_of
from llm_conformance.harness.signatures import Signature


@dataclass(frozen=True)
class Shows(Signature):
    """Each given pattern is found in its part of the finding. A part that is not text is read as JSON."""

    name = "shows"
    input: str = ""
    expected: str = ""
    actual: str = ""

    def __post_init__(self) -> None:
        regex.compile(self.input), regex.compile(self.expected), regex.compile(self.actual)
        if not (self.input or self.expected or self.actual):
            raise ValueError("it needs a pattern for input, expected or actual")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return _found(self.input, input) and _found(self.expected, expected) and _found(self.actual, actual)


@dataclass(frozen=True, kw_only=True)
class OnTokens:
    """For signatures that read a model's vocabulary."""

    model: Model | None = field(default=None, repr=False)

    def for_model(self, model: Model) -> Self:
        return replace(self, model=model)

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.model
        return vocabulary_of(self.model)

    def compile(self, pattern: str) -> Any:
        """A pattern in which @special, @stripping and @pad stand for those tokens of the model."""
        if not regex.search("@(special|stripping|pad)", pattern):
            return regex.compile(pattern)
        assert self.model
        added = self.vocabulary.added
        groups = {
            "special": [id for id, token in added.items() if token.special],
            "stripping": [id for id, token in added.items() if token.strips],
            "pad": declared_ids(self.model, "pad") or declared_ids(self.model, "eos"),
        }
        for name, ids in groups.items():
            texts = [regex.escape(added[id].text) for id in ids if id in added]
            pattern = pattern.replace(f"@{name}", f"(?:{'|'.join(texts) or '(?!)'})")
        return regex.compile(pattern)

    def cut_out(self, value: Any, pattern: Any) -> Any:
        """Remove a pattern from every text in a value, and from every id list the ids that spell it."""

        def from_ids(ids: list[int]) -> list[int]:
            pieces = [self.vocabulary.spell([id]) for id in ids]
            text = b"".join(pieces).decode(errors="surrogateescape")
            found = pattern.finditer(text)
            spans = [
                [len(text[:at].encode(errors="surrogateescape")) for at in each.span()] for each in found
            ]
            ends = itertools.accumulate(map(len, pieces))
            return [
                id
                for id, piece, end in zip(ids, pieces, ends, strict=True)
                if not any(start < end and end - len(piece) < stop for start, stop in spans)
            ]

        return _walk(value, lambda text: pattern.sub("", text), from_ids)


@dataclass(frozen=True)
class TextTrigger(OnTokens, Signature):
    """The input holds or spells `pattern`, and the output shows `actual`."""

    name = "text"
    pattern: str
    actual: str

    def __post_init__(self) -> None:
        regex.compile(self.pattern), regex.compile(self.actual)

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return self.without(input) != input and _found(self.actual, actual)

    def without(self, input: Any) -> Any:
        return self.cut_out(input, self._trigger)


@dataclass(frozen=True)
class Rewrites(OnTokens, Signature):
    """The output is the expected text with `pattern` turned `to` something else, or to nothing."""

    name = "rewrites"
    pattern: str
    to: str = ""

    def __post_init__(self) -> None:
        regex.compile(self.pattern)

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if not (isinstance(expected, str) and isinstance(actual, str) and self._trigger.search(expected)):
            return False
        # Runtimes differ in dummy spaces, and in how many U+FFFD stand for bad bytes.
        loose = str.maketrans("", "", " \ufffd")
        return self._trigger.sub(self.to, expected).translate(loose) == actual.translate(loose)

    def without(self, input: Any) -> Any:
        return self.cut_out(input, self._trigger)


@dataclass(frozen=True)
class KeepsWhitespace(OnTokens, Signature):
    """The output is the expected text, but for whitespace after a token that should swallow it."""

    name = "keeps_whitespace"

    @cached_property
    def _trigger(self) -> Any:
        return self.compile(r"(?<=@stripping)\s+")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        texts = [
            self.vocabulary.text(each) if isinstance(each, list) else each for each in (expected, actual)
        ]
        if not all(isinstance(text, str) for text in texts) or texts[0] == texts[1]:
            return False
        right, wrong = (self._trigger.sub("", text).lstrip(" ") for text in texts)
        return right == wrong and bool(self._trigger.search(texts[1]))

    def without(self, input: Any) -> Any:
        return self._trigger.sub("", input) if isinstance(input, str) else input


@dataclass(frozen=True)
class IdTrigger(OnTokens, Signature):
    """The input holds one of some ids, and the output shows `actual`."""

    name = "ids"
    actual: str
    ranges: list[list[int]] = field(default_factory=list)  # inclusive
    which: Literal["", "no token", "part of a character"] = ""

    def __post_init__(self) -> None:
        regex.compile(self.actual)
        if self.which not in ("", "no token", "part of a character"):
            raise ValueError('which is "no token" or "part of a character"')
        if not (self.ranges or self.which) or any(len(bounds) != 2 for bounds in self.ranges):
            raise ValueError("it needs `which`, or `ranges` as a list of [first, last] pairs")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return self.without(input) != input and _found(self.actual, actual)

    def without(self, input: Any) -> Any:
        return _walk(input, str, lambda ids: [id for id in ids if not self._triggers(id)])

    def _triggers(self, id: int) -> bool:
        if self.which == "no token":
            return id not in self.vocabulary.pieces and id not in self.vocabulary.added
        if self.which == "part of a character":
            return id in self.vocabulary.pieces and id not in self.vocabulary.words
        return any(first <= id <= last for first, last in self.ranges)


def _found(pattern: str, value: Any) -> bool:
    return regex.search(pattern, value if isinstance(value, str) else json.dumps(value)) is not None


def _walk(value: Any, on_text: Callable[[str], str], on_ids: Callable[[list[int]], list[int]]) -> Any:
    if isinstance(value, str):
        return on_text(value)
    if isinstance(value, dict):
        return {key: _walk(item, on_text, on_ids) for key, item in value.items()}
    if isinstance(value, list) and value and all(isinstance(item, int) for item in value):
        return on_ids(value)
    return [_walk(item, on_text, on_ids) for item in value] if isinstance(value, list) else value
