"""Shrinks a conversation or an assistant turn. Hypothesis's shrinker would need hundreds of slow requests."""

from collections.abc import Callable, Iterator
from typing import Any

from llm_conformance.harness.api import FindFirstFailingInput

# Inside a call's arguments, these are ordinary keys. Without `description`, a more difficult one is used.
REQUIRED_KEYS = ("turns", "name", "arguments", "description")
# The other keywords of a schema are kept, so that it stays well-formed.
REMOVABLE_KEYWORDS = (
    *("title", "default", "format", "pattern", "minLength", "maxLength", "uniqueItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
)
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
        if _is_removable(path):
            yield (path, node), _replace_at(value, path, None)
    for path, node in nodes:
        is_name = path[-1] in ("name", "role") and "arguments" not in path
        if isinstance(node, str) and node and not is_name and "schemas" not in path:
            half = len(node) // 2
            for simpler in dict.fromkeys(["a", node[:half], node[half:], node[1:], node[:-1]]):
                if simpler and simpler != node:
                    yield (path, simpler), _replace_at(value, path, simpler)


def _is_removable(path: JsonPath) -> bool:
    if "schemas" in path[:-2]:
        return path[-1] in REMOVABLE_KEYWORDS
    if "arguments" in path[:-1] or "schemas" in path[:-1]:
        return True
    is_in_message = len(path) > 2 and path[-3] in ("before", "after")
    return not is_in_message and path[-1] not in REQUIRED_KEYS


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
