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
    differs_in: str | None = (
        None  # those fields hold the expected text, once this is deleted from each string
    )
    # The least and the most tokens that each such node adds to a prompt whose length is claimed.
    surplus: Sequence[int] = ()
    dropped: bool = False  # the prompt may also be shorter by the node's own text

    def __post_init__(self) -> None:
        for pattern in (self.at, self.value, self.beside, self.actual, self.differs_in or ""):
            regex.compile(pattern)
        if not (self.differs or self.actual or self.surplus):
            raise ValueError("it needs `differs`, `actual` or `surplus`")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.at != Node.at and self.without(input) == input:
            return False
        if self.surplus and isinstance(actual, int) and isinstance(expected, int):
            return actual - expected in self._surplus_of(input)
        if isinstance(actual, dict) and isinstance(expected, dict) and self.differs:
            wrong = {key for key in expected if _text(actual.get(key)) != _text(expected[key])}
            alike = self.differs_in is None or self._rest(actual) == self._rest(expected)
            return wrong <= set(self.differs) and alike and bool(regex.search(self.actual, _text(actual)))
        are_prompts = type(actual) is str and isinstance(expected, str)
        if are_prompts and self.differs_in is not None and self._less(actual) != self._less(expected):
            return False
        return bool(self.actual and regex.search(self.actual, _text(actual)))

    def _surplus_of(self, input: Any) -> range:
        """A template may not render every node, so any of them may be the only one that counts."""
        least, most = self.surplus
        texts = [_text(node) for path, node in _nodes(input, "") if self._is_trigger(path, node)] or [""]
        # No text has more tokens than bytes.
        lows = [least - len(text.encode()) if self.dropped else least for text in texts]
        return range(min(*lows, sum(lows)), max(most, most * len(texts)) + 1)

    def _rest(self, message: dict[str, Any]) -> str:
        """The fields of `differs` as one text, in their order, so that text may move from one to the next."""
        nodes = [each for key in self.differs for each in sorted(_nodes(message.get(key), ""))]
        leaves = [(path, node) for path, node in nodes if not isinstance(node, dict | list)]
        return "".join(path + self._less(_text(node)) for path, node in leaves)

    def _less(self, text: str) -> str:
        return regex.sub(self.differs_in, "", text)

    def _is_trigger(self, path: str, node: Any) -> bool:
        return bool(regex.fullmatch(self.at, path) and regex.search(self.value, _text(node)))

    def without(self, input: Any) -> Any:
        """A text becomes a plain one, and any other node goes."""

        def cleaned(node: Any, path: str) -> Any:
            if self._is_trigger(path, node):
                return "a" if isinstance(node, str) and not regex.search(self.value, "a") else GONE
            if not isinstance(node, dict | list):
                return node
            members = {key: cleaned(each, _below(path, key)) for key, each in _members(node)}
            kept = {key: each for key, each in members.items() if each is not GONE}
            return kept if isinstance(node, dict) else list(kept.values())

        accompanied = not self.beside or any(regex.fullmatch(self.beside, at) for at, _ in _nodes(input, ""))
        return cleaned(input, "") if accompanied else input


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _members(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".")


def _nodes(node: Any, path: str) -> list[tuple[str, Any]]:
    below = (each for key, member in _members(node) for each in _nodes(member, _below(path, key)))
    return [(path, node), *below]
