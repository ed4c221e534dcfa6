"""The signature of faults on conversations and answers with tools. docs/ledger.md describes it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from llm_conformance.harness.ledger.signatures import Signature

GONE = object()


@dataclass(frozen=True)
class Node(Signature):
    """The input has a node whose path matches `at`, and whose text or JSON holds `value`."""

    name = "node"
    kinds = ("conversation", "answer")
    at: str = "(?!)"  # against the whole of a path such as calls.0.arguments.word
    value: str = ""
    beside: str = ""  # a path that the input must have too
    differs: Sequence[str] = ()  # the only fields of a parsed message that may be wrong
    actual: str = ""  # found in the output. Only with this does an exception match

    def __post_init__(self) -> None:
        for pattern in (self.at, self.value, self.beside, self.actual):
            regex.compile(pattern)
        if not (self.differs or self.actual):
            raise ValueError("it needs `differs` or `actual`")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.at != Node.at and self.without(input) == input:
            return False
        if isinstance(actual, dict) and isinstance(expected, dict) and self.differs:
            wrong = {key for key in expected if _text(actual.get(key)) != _text(expected[key])}
            return wrong <= set(self.differs) and bool(regex.search(self.actual, _text(actual)))
        return bool(self.actual and regex.search(self.actual, _text(actual)))

    def without(self, input: Any) -> Any:
        """A text becomes a plain one, and any other node goes."""

        def cleaned(node: Any, path: str) -> Any:
            if regex.fullmatch(self.at, path) and regex.search(self.value, _text(node)):
                return "a" if isinstance(node, str) and not regex.search(self.value, "a") else GONE
            if not isinstance(node, dict | list):
                return node
            members = {key: cleaned(each, _below(path, key)) for key, each in _members(node)}
            kept = {key: each for key, each in members.items() if each is not GONE}
            return kept if isinstance(node, dict) else list(kept.values())

        accompanied = not self.beside or any(regex.fullmatch(self.beside, each) for each in _paths(input, ""))
        return cleaned(input, "") if accompanied else input


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _members(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".")


def _paths(node: Any, path: str) -> list[str]:
    return [path, *(each for key, member in _members(node) for each in _paths(member, _below(path, key)))]
