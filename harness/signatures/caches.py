"""Signatures for faults of caches. An input is a list of chunks, or a history of [step, value] pairs."""

import re
from dataclasses import dataclass
from typing import Any

from llm_conformance.harness.signatures import Signature


class OfCaches(Signature):
    """Matches an input that holds the trigger: on wrong scores, or on an exception that shows `raises`."""

    raises: str

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without(input) == input:
            return False
        if self.raises:
            return isinstance(actual, str) and re.search(self.raises, actual) is not None
        return isinstance(actual, dict)


@dataclass(frozen=True)
class WarmFeed(OfCaches):
    """Tokens are fed to a cache that already holds some: `several` at once, or `one`, or `any` number."""

    name = "warm_feed"
    tokens: str
    raises: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens not in ("one", "several", "any"):
            raise ValueError('tokens must be "one", "several" or "any"')

    def without(self, input: Any) -> Any:
        if self.tokens == "any":
            return input[:1]
        first, *rest = _steps(input)
        steps = [first]
        for step, value in rest:
            if step != "extend" or self.tokens == ("one" if len(value) > 1 else "several"):
                steps.append([step, value])
            elif self.tokens == "several":
                steps += [[step, [token]] for token in value]
            else:
                steps.append([step, [*value, value[0] ^ 1]])  # with a neighbour of that id
        return _like(input, steps)


@dataclass(frozen=True)
class PastPosition(OfCaches):
    """More than `position` tokens are fed in all, as it takes to fill a window of that size."""

    name = "past_position"
    position: int
    raises: str = ""

    def without(self, input: Any) -> Any:
        steps, room = [], self.position
        for step, value in _steps(input):
            if room:
                steps.append([step, value[:room] if step == "extend" else value])
                room -= len(steps[-1][1]) if step == "extend" else 0
        return _like(input, steps)


@dataclass(frozen=True)
class AfterStep(OfCaches):
    """A history holds this step, such as a trim."""

    name = "after_step"
    step: str
    raises: str = ""

    def without(self, input: Any) -> Any:
        gone = {self.step, {"save": "load", "fork": "switch"}.get(self.step)}
        return _like(input, [each for each in _steps(input) if each[0] not in gone])


def _steps(input: Any) -> list[Any]:
    return input if isinstance(input[0][0], str) else [["extend", chunk] for chunk in input]


def _like(input: Any, steps: list[Any]) -> Any:
    return steps if isinstance(input[0][0], str) else [chunk for _, chunk in steps]
