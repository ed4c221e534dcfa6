"""Shrinks a conversation or an assistant turn. Hypothesis's shrinker would need hundreds of slow requests."""

from collections.abc import Callable, Iterator
from typing import Any

from llm_conformance.harness.api import FindFirstFailingInput

REQUIRED_KEYS = ("turns", "name", "arguments")  # inside a call's arguments, these are ordinary keys
JsonPath = tuple[Any, ...]


def json_shrinker(max_attempts: int) -> Callable[[Any, FindFirstFailingInput], Any]:
    """The shrinker tries one candidate at a time: first with parts removed, then with shorter strings."""

    def shrink(value: Any, first_failing: FindFirstFailingInput) -> Any:
        attempts: set[str] = set()
        while len(attempts) < max_attempts:
            untried = ((edit, result) for edit, result in _candidates(value) if repr(edit) not in attempts)
            edit, candidate = next(untried, (None, None))
            if edit is None:
                break
            if first_failing([candidate]) is None:
                attempts.add(repr(edit))  # an edit that made the failure disappear is not tried again
            else:
                value = candidate
                attempts.add(repr(candidate))  # only so that it counts as an attempt
        return value

    return shrink


def _candidates(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yields (edit, smaller value) pairs."""
    nodes = sorted(_descendants(value, ()), key=lambda pair: len(pair[0]))
    for path, node in nodes:
        if "arguments" in path[:-1] or path[-1] not in REQUIRED_KEYS:
            yield (path, node), _replace_at(value, path, None)
    for path, node in nodes:
        is_tool_name = path[-1] == "name" and "arguments" not in path
        if isinstance(node, str) and node and not is_tool_name:
            half = len(node) // 2
            for simpler in dict.fromkeys(["a", node[:half], node[half:], node[1:], node[:-1]]):
                if simpler and simpler != node:
                    yield (path, simpler), _replace_at(value, path, simpler)


def _descendants(value: Any, path: JsonPath) -> Iterator[tuple[JsonPath, Any]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), child
            yield from _descendants(child, (*path, key))


def _replace_at(value: Any, path: JsonPath, new: Any) -> Any:
    """Returns a copy with the node replaced, or removed if `new` is None."""
    key, rest, copy = path[0], path[1:], value.copy()
    if rest:
        copy[key] = _replace_at(value[key], rest, new)
    elif new is None:
        del copy[key]
    else:
        copy[key] = new
    return copy
