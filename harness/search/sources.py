"""Where a claim's inputs come from, and how each sort is made smaller. Inputs are JSON values."""

import contextlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, ClassVar
from unittest import mock

import hypothesis
from hypothesis import HealthCheck, Phase, strategies
from hypothesis.errors import HypothesisException
from hypothesis.internal.conjecture import providers
from hypothesis.internal.conjecture.engine import ConjectureRunner
from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.options import Options
from llm_conformance.harness.search.disk_cache import disk_cached

# Given candidates, returns the first that still fails, or None.
FirstFailing = Callable[[list[Any]], Any]


class Source(ABC):
    """Sources are told apart by identity. Return the same object, and runtimes share its inputs."""

    reports: ClassVar[int] = 1  # how many failures of one kind are shrunk and reported

    @abstractmethod
    def batches(self, options: Options) -> Iterator[list[Any]]: ...

    def shrink(self, value: Any, first_failing: FirstFailing, options: Options) -> Any:
        return value


@dataclass(frozen=True, eq=False)
class Given(Source):
    """A few inputs, each judged and reported as it is."""

    inputs: Sequence[Any]
    reports = 10

    def batches(self, options: Options) -> Iterator[list[Any]]:
        yield list(self.inputs)


@dataclass(frozen=True, eq=False)
class Sweep(Source):
    """Every member of a finite domain, smallest first.

    With `pack`, that many texts or id lists are joined into one input, and tried alone only if it fails.
    """

    members: Callable[[], Iterable[Any]]
    pack: int = 1
    batch: int = 16384
    shrinker: Callable[[Any, FirstFailing], Any] | None = None

    def batches(self, options: Options) -> Iterator[list[Any]]:
        return chunks(self.members(), self.batch)

    def shrink(self, value: Any, first_failing: FirstFailing, options: Options) -> Any:
        return self.shrinker(value, first_failing) if self.shrinker else value


@dataclass(frozen=True, eq=False)
class Sequences(Source):
    """Texts or id lists from a Hypothesis strategy, drawn many at a time and shrunk by `cut`."""

    strategy: SearchStrategy[Any]
    examples: int  # at default effort
    reports = 3
    DRAWN_TOGETHER = 10
    ROUND = 2000

    def batches(self, options: Options) -> Iterator[list[Any]]:
        total = options.effort.scale(self.examples)
        for start in range(0, total, self.ROUND):
            count, seed = min(self.ROUND, total - start), f"{options.seed}:{start}"
            yield disk_cached(options.effort, self, [count, seed], partial(self._draw, count, seed))

    def _draw(self, count: int, seed: str) -> list[Any]:
        drawn: list[Any] = []
        many = strategies.tuples(*[self.strategy] * self.DRAWN_TOGETHER)
        # Hypothesis follows each example with copies that repeat one part. Here that would make
        # four inputs in five duplicates.
        with mock.patch.object(ConjectureRunner, "generate_mutations_from", create=True):
            _explore(many, drawn.extend, math.ceil(count / self.DRAWN_TOGETHER), seed)
        return unique(drawn)

    def shrink(self, value: Any, first_failing: FirstFailing, options: Options) -> Any:
        return cut(value, first_failing)


@dataclass(frozen=True, eq=False)
class Generated(Source):
    """Structured inputs, such as chats and cache histories, which Hypothesis draws and shrinks."""

    strategy: SearchStrategy[Any]
    examples: int  # at default effort
    shrink_calls: int = 150

    def batches(self, options: Options) -> Iterator[list[Any]]:
        def draw() -> list[Any]:
            drawn: list[Any] = []
            self._explore(drawn.append, options)
            return unique(drawn)

        yield disk_cached(options.effort, self, [options.effort.scale(self.examples), options.seed], draw)

    def shrink(self, value: Any, first_failing: FirstFailing, options: Options) -> Any:
        # The same seed draws `value` again, and from there on Hypothesis sees a failing test.
        target, verdicts, smallest = json.dumps(value), dict[str, bool](), value

        def test(candidate: Any) -> None:
            nonlocal smallest
            key = json.dumps(candidate)
            if key == target:
                verdicts[key] = True
            elif key not in verdicts and 0 < len(verdicts) <= self.shrink_calls:
                verdicts[key] = first_failing([candidate]) is not None
            if verdicts.get(key):
                smallest = candidate
                raise _StillFails

        with contextlib.suppress(_StillFails, HypothesisException):
            self._explore(test, options)
        return smallest

    def _explore(self, test: Callable[[Any], None], options: Options) -> None:
        as_json = self.strategy.map(lambda value: json.loads(json.dumps(value)))
        _explore(as_json, test, options.effort.scale(self.examples), str(options.seed))


class _StillFails(Exception):
    pass


def _explore(strategy: SearchStrategy[Any], test: Callable[[Any], None], examples: int, seed: str) -> None:
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def run(value: Any) -> None:
        test(value)

    # Hypothesis mixes in literals from whatever local modules are loaded. A seed would then mean
    # other inputs in each process, and a bug's input in a test file could pass for a discovery.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants, create=True):  # type: ignore[attr-defined]
        run()


def cut(value: Any, first_failing: FirstFailing) -> Any:
    """Shrink a text or an id list by deleting stretches of it, then by plainer characters.

    Unlike Hypothesis's shrinker it tries a batch per call to the worker, cuts inside the fragments
    that a strategy glued together, and works on inputs that no strategy drew.
    """
    width = len(value)
    while width:
        starts = range(0, len(value) - width + 1, max(1, width // 4))
        smaller = first_failing(unique(value[:start] + value[start + width :] for start in starts))
        if smaller is None:
            width = width - 1 if width <= 4 else width // 2
        else:
            value, width = smaller, min(max(width, 4), len(smaller))
    if isinstance(value, str) and len(value) <= 40:
        plain = "a0 "
        for index, character in enumerate(value):
            candidates = [
                value[:index] + other + value[index + 1 :] for other in plain.partition(character)[0]
            ]
            value = first_failing(candidates) or value
    return value


def unique(values: Iterable[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def chunks(values: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(values)
    while chunk := list(islice(iterator, size)):
        yield chunk
