"""Makes a conversation or an answer smaller. Hypothesis's shrinker would take hundreds of slow requests."""

from collections.abc import Callable, Iterator
from typing import Any

from llm_conformance.harness.api import FirstFailing

KEPT = ("turns", "name", "arguments")  # of our own keys
Path = tuple[Any, ...]


def shrinker(calls: int) -> Callable[[Any, FirstFailing], Any]:
    """It tries at most so many candidates, one at a time: with less in them, then with shorter texts."""

    def shrink(value: Any, first_failing: FirstFailing) -> Any:
        tried: set[str] = set()
        while len(tried) < calls:
            untried = (each for each in _candidates(value) if repr(each[0]) not in tried)
            step, candidate = next(untried, (None, None))
            if step is None:
                break
            if first_failing([candidate]) is None:
                tried.add(repr(step))
            else:
                value = candidate
                tried.add(repr(candidate))  # so that it counts
        return value

    return shrink


def _candidates(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each with a name for its step, which is not tried again once it has mended the fault."""
    nodes = sorted(_nodes(value, ()), key=lambda node: len(node[0]))
    for path, node in nodes:
        if "arguments" in path[:-1] or path[-1] not in KEPT:
            yield (path, node), _with(value, path, None)
    for path, node in nodes:
        if isinstance(node, str) and (path[-1] != "name" or "arguments" in path):
            half = len(node) // 2
            for shorter in dict.fromkeys(["a", node[:half], node[half:], node[1:], node[:-1]]):
                if shorter and (len(shorter) < len(node) or shorter == "a" != node != ""):
                    yield (path, shorter), _with(value, path, shorter)


def _nodes(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, member in members:
        yield (*path, key), member
        yield from _nodes(member, (*path, key))


def _with(value: Any, path: Path, new: Any) -> Any:
    """With None, the node goes."""
    key, *rest = path
    copy = value.copy()
    if rest or new is not None:
        copy[key] = _with(value[key], tuple(rest), new) if rest else new
    else:
        del copy[key]
    return copy
