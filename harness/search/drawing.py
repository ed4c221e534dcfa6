"""Generates and shrinks values of a Hypothesis strategy.

Values come from `fuzz_one_input`, which builds a value from the bytes that it is given. Hypothesis's normal
generation is unsuitable, because it mixes in literals from whichever local modules are loaded. One seed would
then give different inputs in each process, and a bug's input copied from a test file could look like a
discovery.
"""

import contextlib
import json
import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import HypothesisException
from hypothesis.strategies import SearchStrategy

RANDOM_BYTES_PER_EXAMPLE = 8192  # the most that Hypothesis uses for one value
GENERATION_ATTEMPTS_PER_EXAMPLE = 10  # a strategy may reject a value, or have few distinct ones


def generate_examples(strategy: SearchStrategy[Any], count: int, seed: str) -> list[Any]:
    """Up to `count` distinct values, each after a round trip through JSON."""
    values: dict[str, Any] = {}
    fuzz = _make_hypothesis_test(
        strategy, lambda key: values.setdefault(key, json.loads(key))
    ).hypothesis.fuzz_one_input
    for buffer in islice(_random_bytes(seed), GENERATION_ATTEMPTS_PER_EXAMPLE * count):
        fuzz(buffer)
        if len(values) == count:
            break
    return list(values.values())


def shrink_example(
    strategy: SearchStrategy[Any],
    count: int,
    seed: str,
    value: Any,
    fails: Callable[[Any], bool],
    max_calls: int,
) -> Any:
    """Shrink a value from `generate_examples`, calling `fails` at most `max_calls` times.

    A value that `generate_examples` does not produce for this seed and count is returned unchanged.
    """
    target, verdicts, smallest = json.dumps(value), dict[str, bool](), value

    def check(key: str) -> None:
        nonlocal smallest
        if key == target:
            verdicts[key] = True
        elif key not in verdicts and 0 < len(verdicts) <= max_calls:
            verdicts[key] = fails(json.loads(key))
        if verdicts.get(key):
            smallest = json.loads(key)
            raise _ExampleStillFails

    test = _make_hypothesis_test(strategy, check)
    # The same bytes generate `value` again. Its failure is saved in the database, and running the test then
    # shrinks it.
    with contextlib.suppress(_ExampleStillFails):
        for buffer in islice(_random_bytes(seed), GENERATION_ATTEMPTS_PER_EXAMPLE * count):
            test.hypothesis.fuzz_one_input(buffer)
        return value
    with contextlib.suppress(_ExampleStillFails, HypothesisException):
        test()
    return smallest


class _ExampleStillFails(Exception):
    pass


def _random_bytes(seed: str) -> Iterator[bytes]:
    generator = random.Random(seed)
    while True:
        yield generator.randbytes(RANDOM_BYTES_PER_EXAMPLE)


def _make_hypothesis_test(strategy: SearchStrategy[Any], check: Callable[[str], object]) -> Any:
    """A Hypothesis test that calls `check` with each value as JSON."""

    @hypothesis.settings(  # outermost, because `seed` resets the database
        database=InMemoryExampleDatabase(),
        deadline=None,
        derandomize=False,
        phases=[Phase.reuse, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.seed(0)
    @hypothesis.given(strategy)
    def test(value: Any) -> None:
        check(json.dumps(value))

    return test
