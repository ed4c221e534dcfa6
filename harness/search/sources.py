"""The sources of a claim's inputs, and how each type shrinks a failing one. Inputs are JSON values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, ClassVar

from hypothesis.strategies import SearchStrategy

from llm_conformance.harness.options import Effort
from llm_conformance.harness.search import drawing
from llm_conformance.harness.search.disk_cache import disk_cached
from llm_conformance.harness.settings import Settings

# Given candidates, returns the first that still fails, or None.
FindFirstFailingInput = Callable[[list[Any]], Any]
Shrinker = Callable[[Any, FindFirstFailingInput], Any]


class Source(ABC):
    """Sources are compared by identity, so runtimes share generated inputs only if they use one object."""

    max_failures_reported: ClassVar[int] = 1  # how many failures of one kind are shrunk and reported

    @abstractmethod
    def input_batches(self, options: Settings) -> Iterator[list[Any]]: ...

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        return value


@dataclass(frozen=True, eq=False)
class Given(Source):
    """A short list of inputs, which are reported without shrinking."""

    inputs: Sequence[Any]
    max_failures_reported = 10

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        yield list(self.inputs)


@dataclass(frozen=True, eq=False)
class Sweep(Source):
    """Every member of a finite domain, smallest first.

    With `pack`, that many texts or id lists are concatenated into one input, and are run separately only if
    that input fails.
    """

    members: Callable[[], Iterable[Any]]
    pack: int = 1
    batch: int = 16384
    shrinker: Shrinker | None = None

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        return split_into_batches(self.members(), self.batch)

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        return self.shrinker(value, first_failing) if self.shrinker else value


@dataclass(frozen=True, eq=False)
class Sequences(Source):
    """Texts or id lists from a Hypothesis strategy, shrunk by `cut`."""

    strategy: SearchStrategy[Any]
    examples: int  # at default effort
    shrinker: Shrinker | None = None  # replaces `cut`
    max_failures_reported = 3
    BATCH_SIZE = 2000  # limits how many inputs are in memory at a time

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        total = options.effort.scale(self.examples)
        for start in range(0, total, self.BATCH_SIZE):
            yield _generate_inputs_with_disk_cache(
                self, min(self.BATCH_SIZE, total - start), f"{options.seed}:{start}", options.effort
            )

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        return (self.shrinker or cut)(value, first_failing)


@dataclass(frozen=True, eq=False)
class Generated(Source):
    """Structured inputs, such as chats, which Hypothesis generates and shrinks."""

    strategy: SearchStrategy[Any]
    examples: int  # at default effort
    max_shrink_calls: int = 150
    shrinker: Shrinker | None = None  # replaces Hypothesis's shrinker

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        yield _generate_inputs_with_disk_cache(
            self, options.effort.scale(self.examples), str(options.seed), options.effort
        )

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        if self.shrinker:
            return self.shrinker(value, first_failing)

        def fails(candidate: Any) -> bool:
            return first_failing([candidate]) is not None

        count = options.effort.scale(self.examples)
        return drawing.shrink_example(
            self.strategy, count, str(options.seed), value, fails, self.max_shrink_calls
        )


@dataclass(frozen=True, eq=False)
class Subset(Source):
    """Every `step`th input of another source from `start` on, among those for which `applies` is true.

    Subsets of one source let slow pipelines each try different inputs.
    """

    source: Source
    applies: Callable[[Any], Any] = lambda _: True
    start: int = 0
    step: int = 1

    def input_batches(self, options: Settings) -> Iterator[list[Any]]:
        for batch in self.source.input_batches(options):
            yield list(filter(self.applies, batch[self.start :: self.step]))

    def shrink(self, value: Any, first_failing: FindFirstFailingInput, options: Settings) -> Any:
        return self.source.shrink(value, first_failing, options)


@lru_cache(maxsize=4)  # for subsets
def _generate_inputs_with_disk_cache(
    source: Sequences | Generated, count: int, seed: str, effort: Effort
) -> list[Any]:
    return disk_cached(
        effort, source, [count, seed], lambda: drawing.generate_examples(source.strategy, count, seed)
    )


def cut(value: Any, first_failing: FindFirstFailingInput) -> Any:
    """Shrink a text or an id list by deleting slices of it, then by substituting simpler characters.

    Hypothesis's shrinker ends with longer texts after five times as many calls (benchmarks/shrinkers.py). It
    tries one candidate per call, and cannot delete inside the fragments that a strategy concatenated.
    """
    width = len(value)
    while width:
        starts = range(0, len(value) - width + 1, max(1, width // 4))
        smaller = first_failing(
            without_duplicates(value[:start] + value[start + width :] for start in starts)
        )
        if smaller is None:
            width = width - 1 if width <= 4 else width // 2
        else:
            value, width = smaller, min(max(width, 4), len(smaller))
    if isinstance(value, str) and len(value) <= 40:
        simplest = "a0 "  # in order of preference; a character is replaced only by an earlier one
        for index, character in enumerate(value):
            candidates = [
                value[:index] + replacement + value[index + 1 :]
                for replacement in simplest.partition(character)[0]
            ]
            value = first_failing(candidates) or value
    return value


def without_duplicates(values: Iterable[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def split_into_batches(values: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(values)
    while chunk := list(islice(iterator, size)):
        yield chunk
