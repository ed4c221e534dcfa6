"""Draws and shrinks values of a Hypothesis strategy.

Values come from `fuzz_one_input`, which builds one from the bytes that it is given. Hypothesis's own
generation would not do: it mixes in literals from whatever local modules are loaded, so a seed would mean
other inputs in each process, and a bug's input in a test file could pass for a discovery.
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

BYTES_PER_VALUE = 8192  # the most that Hypothesis spends on one
TRIES_PER_VALUE = 10  # a strategy may reject what it draws, or have few values


def draw(strategy: SearchStrategy[Any], count: int, seed: str) -> list[Any]:
    """`count` different values, or all that turn up. They are as JSON gives them back."""
    drawn: dict[str, Any] = {}
    fuzz = _test(strategy, lambda key: drawn.setdefault(key, json.loads(key))).hypothesis.fuzz_one_input
    for source in islice(_random_bytes(seed), TRIES_PER_VALUE * count):
        fuzz(source)
        if len(drawn) == count:
            break
    return list(drawn.values())


def shrink(
    strategy: SearchStrategy[Any], count: int, seed: str, value: Any, fails: Callable[[Any], bool], calls: int
) -> Any:
    """Shrink one of the values of `draw`, and ask `fails` at most `calls` times. Any other stays as it is."""
    target, verdicts, smallest = json.dumps(value), dict[str, bool](), value

    def check(key: str) -> None:
        nonlocal smallest
        if key == target:
            verdicts[key] = True
        elif key not in verdicts and 0 < len(verdicts) <= calls:
            verdicts[key] = fails(json.loads(key))
        if verdicts.get(key):
            smallest = json.loads(key)
            raise _StillFails

    test = _test(strategy, check)
    # The same bytes give `value` again. Its failure goes into the database, from which the test shrinks it.
    with contextlib.suppress(_StillFails):
        for source in islice(_random_bytes(seed), TRIES_PER_VALUE * count):
            test.hypothesis.fuzz_one_input(source)
        return value
    with contextlib.suppress(_StillFails, HypothesisException):
        test()
    return smallest


class _StillFails(Exception):
    pass


def _random_bytes(seed: str) -> Iterator[bytes]:
    generator = random.Random(seed)
    while True:
        yield generator.randbytes(BYTES_PER_VALUE)


def _test(strategy: SearchStrategy[Any], check: Callable[[str], object]) -> Any:
    """A Hypothesis test that gives `check` each value's JSON."""

    @hypothesis.settings(  # outermost, since `seed` takes the database away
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
