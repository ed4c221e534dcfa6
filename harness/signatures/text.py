"""Signatures for faults on texts and id lists."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from llm_conformance.harness.signatures import Signature


@dataclass(frozen=True)
class Shows(Signature):
    """Each given pattern is found in its part of the finding. A part that is not text is read as JSON."""

    name = "shows"
    input: str = ""
    expected: str = ""
    actual: str = ""

    def __post_init__(self) -> None:
        if not any(re.compile(pattern).pattern for pattern in (self.input, self.expected, self.actual)):
            raise ValueError("it needs a pattern for input, expected or actual")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return _found(self.input, input) and _found(self.expected, expected) and _found(self.actual, actual)


@dataclass(frozen=True)
class TextTrigger(Signature):
    """A text of the input holds `pattern`, and the output shows `actual`."""

    name = "text"
    pattern: str
    actual: str
    harmless: str = ""  # what takes the trigger's place when the search goes on

    def __post_init__(self) -> None:
        re.compile(self.pattern), re.compile(self.actual)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return self.without(input) != input and _found(self.actual, actual)

    def without(self, input: Any) -> Any:
        return _on_texts(input, lambda text: re.sub(self.pattern, self.harmless, text))


@dataclass(frozen=True)
class Deletes(Signature):
    """The output is the expected text less whatever matches `pattern`."""

    name = "deletes"
    pattern: str

    def __post_init__(self) -> None:
        re.compile(self.pattern)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return isinstance(expected, str) and expected != actual == re.sub(self.pattern, "", expected)

    def without(self, input: Any) -> Any:
        return _on_texts(input, lambda text: re.sub(self.pattern, "", text))


@dataclass(frozen=True)
class IdTrigger(Signature):
    """The input holds an id in one of the inclusive `ranges`, and the output shows `actual`."""

    name = "ids"
    actual: str
    ranges: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        re.compile(self.actual)
        if not self.ranges or any(len(bounds) != 2 for bounds in self.ranges):
            raise ValueError("ranges must be a list of [first, last] pairs")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        return self.without(input) != input and _found(self.actual, actual)

    def without(self, input: Any) -> Any:
        if not isinstance(input, list):
            return input
        return [self.without(item) for item in input if not self._triggers(item)]

    def _triggers(self, item: Any) -> bool:
        return isinstance(item, int) and any(first <= item <= last for first, last in self.ranges)


def _found(pattern: str, value: Any) -> bool:
    return re.search(pattern, value if isinstance(value, str) else json.dumps(value)) is not None


def _on_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_on_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _on_texts(item, change) for key, item in value.items()}
    return value
