"""Signatures of KV cache faults. An input is a list of chunks, or a history of [step, value] pairs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

from llm_conformance.harness.ledger.signatures import Signature


class CacheSignature(Signature):
    """Matches a failure whose input contains the trigger that `without_trigger` removes."""

    accepted_input_kinds: ClassVar[tuple[str, ...]] = ("chunks", "history")
    raises: str  # a regex for the exception. If it is empty, the signature matches wrong logits instead
    wrong: bool = False  # match wrong logits as well as that exception

    def __post_init__(self) -> None:
        re.compile(self.raises)

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without_trigger(input) == input:
            return False
        if isinstance(actual, str):
            return bool(self.raises and re.search(self.raises, actual))
        return isinstance(actual, dict) and (self.wrong or not self.raises)


@dataclass(frozen=True)
class FeedsNonEmptyCache(CacheSignature):
    """Tokens are fed to a cache that is not empty: "several" at once, "one", or "any" number."""

    name = "warm_feed"
    tokens: str
    raises: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens not in ("one", "several", "any"):
            raise ValueError('tokens must be "one", "several" or "any"')

    def without_trigger(self, input: Any) -> Any:
        steps: list[Any] = []
        for (step, value), cached in zip(
            _as_cache_operation_list(input), _cache_length_before_each_operation(input), strict=True
        ):
            # An emptied cache keeps its allocated state, so one token still takes the decoding path.
            is_used = bool(steps) if self.tokens == "one" else cached > 0
            if step != "extend" or not is_used or not self._chunk_triggers_fault(value):
                steps.append([step, value])
            elif self.tokens == "several":
                steps += [[step, [token]] for token in value]
            elif self.tokens == "one":
                steps.append([step, [*value, value[0] ^ 1]])  # add an adjacent id, to make it two tokens
            else:
                break
        return _cache_operations_in_input_format(input, steps)

    def _chunk_triggers_fault(self, chunk: list[int]) -> bool:
        return self.tokens in ("any", "several" if len(chunk) > 1 else "one")


@dataclass(frozen=True)
class CacheGrowsPastPosition(CacheSignature):
    """The cache grows beyond `position` tokens, and so overflows a sliding window of that size."""

    name = "past_position"
    position: int
    raises: str = ""

    def without_trigger(self, input: Any) -> Any:
        steps = []
        for (step, value), cached in zip(
            _as_cache_operation_list(input), _cache_length_before_each_operation(input), strict=True
        ):
            if step == "extend" and cached + len(value) > self.position:
                if cached < self.position:
                    steps.append([step, value[: self.position - cached]])
                break
            steps.append([step, value])
        return _cache_operations_in_input_format(input, steps)


@dataclass(frozen=True)
class UsesCacheOperation(CacheSignature):
    """The history contains this step, such as "trim"."""

    name = "after_step"
    step: str
    raises: str = ""
    wrong: bool = False

    def without_trigger(self, input: Any) -> Any:
        dependent_step = {"save": "load", "fork": "switch"}.get(self.step)
        steps = [
            item for item in _as_cache_operation_list(input) if item[0] not in (self.step, dependent_step)
        ]
        return _cache_operations_in_input_format(input, steps)


@dataclass(frozen=True)
class UsesBatchCacheOperation(CacheSignature):
    """The history of a batched cache contains one of these steps."""

    name = "in_rows"
    accepted_input_kinds = ("batch history",)
    any_of: Sequence[str]
    raises: str = ""
    wrong: bool = False

    def without_trigger(self, input: Any) -> Any:
        steps = list(takewhile(lambda item: item[0] not in self.any_of, input))
        while steps and steps[-1][0] not in ("extend", "extract"):
            steps.pop()
        return steps or [["extend", [[8]]]]


@dataclass(frozen=True)
class PrefillAfterSingleToken(CacheSignature):
    """A batched cache is fed several tokens at once, after it was fed a single token."""

    name = "several_after_one"
    accepted_input_kinds = ("batch history",)
    raises: str = ""

    def without_trigger(self, input: Any) -> Any:
        steps: list[Any] = []
        for step, value in input:
            if step == "extend" and any(earlier == "extend" and len(rows[0]) == 1 for earlier, rows in steps):
                steps += [[step, [[token] for token in column]] for column in zip(*value, strict=True)]
            else:
                steps.append([step, value])
        return steps


def _is_cache_operation_list(input: Any) -> bool:
    return isinstance(input[0][0], str)


def _as_cache_operation_list(input: Any) -> list[Any]:
    return input if _is_cache_operation_list(input) else [["extend", chunk] for chunk in input]


def _cache_length_before_each_operation(input: Any) -> Iterator[int]:
    """Yields the number of tokens in the cache before each step."""
    length, saved_length, fork_lengths = 0, 0, list[int]()
    for step, value in _as_cache_operation_list(input):
        yield length
        if step == "extend":
            length += len(value)
        elif step == "trim":
            length = max(length - value, 0)
        elif step == "reset":
            length = 0
        elif step == "save":
            saved_length = length
        elif step == "load":
            length = saved_length
        else:
            fork_lengths.append(length)
            if step == "switch":
                length = fork_lengths.pop(0)


def _cache_operations_in_input_format(input: Any, steps: list[Any]) -> Any:
    """Drops the steps after the last `extend`, and returns a list of chunks if `input` is one."""
    while len(steps) > 1 and steps[-1][0] != "extend":
        steps.pop()
    return steps if _is_cache_operation_list(input) else [chunk for _, chunk in steps]
