"""Signatures for faults of caches. An input is a list of chunks, or a history of [step, value] pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

from llm_conformance.harness.ledger.signatures import Signature


class OfCaches(Signature):
    """Matches an input that holds the trigger: on wrong logits, or on an exception that shows `raises`."""

    kinds: ClassVar[tuple[str, ...]] = ("chunks", "history")
    raises: str
    wrong: bool = False  # wrong logits count as well as that exception

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without(input) == input:
            return False
        if isinstance(actual, str):
            return bool(self.raises and re.search(self.raises, actual))
        return isinstance(actual, dict) and (self.wrong or not self.raises)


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
        steps = []
        for (step, value), held in zip(_steps(input), _held_before(input), strict=True):
            if step != "extend" or not held or self.tokens == ("one" if len(value) > 1 else "several"):
                steps.append([step, value])
            elif self.tokens == "several":
                steps += [[step, [token]] for token in value]
            elif self.tokens == "one":
                steps.append([step, [*value, value[0] ^ 1]])  # with a neighbour of that id
            else:
                break
        return _like(input, steps)


@dataclass(frozen=True)
class PastPosition(OfCaches):
    """The cache comes to hold more than `position` tokens, as it takes to fill a window of that size."""

    name = "past_position"
    position: int
    raises: str = ""

    def without(self, input: Any) -> Any:
        steps = []
        for (step, value), held in zip(_steps(input), _held_before(input), strict=True):
            if step == "extend" and held + len(value) > self.position:
                steps += [[step, value[: self.position - held]]] * (held < self.position)
                break
            steps.append([step, value])
        return _like(input, steps)


@dataclass(frozen=True)
class AfterStep(OfCaches):
    """A history holds this step, such as a trim."""

    name = "after_step"
    step: str
    raises: str = ""
    wrong: bool = False

    def without(self, input: Any) -> Any:
        gone = {self.step, {"save": "load", "fork": "switch"}.get(self.step)}
        return _like(input, [each for each in _steps(input) if each[0] not in gone])


@dataclass(frozen=True)
class InRows(OfCaches):
    """The history of a batch holds one of these steps."""

    name = "in_rows"
    kinds = ("batch history",)
    any_of: Sequence[str]
    raises: str = ""
    wrong: bool = False

    def without(self, input: Any) -> Any:
        steps = list(takewhile(lambda each: each[0] not in self.any_of, input))
        while steps and steps[-1][0] not in ("extend", "extract"):
            steps.pop()
        return steps or [["extend", [[8]]]]


@dataclass(frozen=True)
class SeveralAfterOne(OfCaches):
    """The rows of a batch are fed several tokens, after a single step."""

    name = "several_after_one"
    kinds = ("batch history",)
    raises: str = ""

    def without(self, input: Any) -> Any:
        steps: list[Any] = []
        for step, value in input:
            if step == "extend" and any(each == step and len(rows[0]) == 1 for each, rows in steps):
                steps += [[step, [[token] for token in column]] for column in zip(*value, strict=True)]
            else:
                steps.append([step, value])
        return steps


def _steps(input: Any) -> list[Any]:
    return input if isinstance(input[0][0], str) else [["extend", chunk] for chunk in input]


def _held_before(input: Any) -> Iterator[int]:
    """How many tokens the cache holds before each step."""
    held, saved, others = 0, 0, list[int]()
    for step, value in _steps(input):
        yield held
        if step in ("extend", "trim", "reset"):
            held = held + len(value) if step == "extend" else max(held - value, 0) if step == "trim" else 0
        elif step in ("save", "load"):
            held = saved = held if step == "save" else saved
        else:
            others.append(held)
            held = others.pop(0) if step == "switch" else held


def _like(input: Any, steps: list[Any]) -> Any:
    while len(steps) > 1 and steps[-1][0] != "extend":
        steps.pop()
    return steps if isinstance(input[0][0], str) else [chunk for _, chunk in steps]
