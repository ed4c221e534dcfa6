"""Signatures of faults on conversations and assistant turns with tools. docs/ledger.md describes them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.ledger.signatures import Signature
from llm_conformance.harness.ledger.signatures.text import SignatureWithVocabulary

REMOVED_NODE_SENTINEL = object()
MAX_TOKENS_OF_TURN_MARKERS = 8
ASSISTANT_HEADER = r">(?i:assistant|model)\b"  # a role's name directly after a marker


@dataclass(frozen=True)
class JsonNodeSignature(Signature):
    """The fault is triggered by a node of the input whose path matches `at` and whose text matches `value`.

    The field names are keys in ledger files. All strings are regular expressions.
    """

    name = "node"
    accepted_input_kinds = ("conversation", "answer", "name")
    at: str = "(?!)"  # must match a whole path, such as calls.0.arguments.word
    value: str = ""  # must occur in the node's text, or in its JSON
    strings_only: bool = False  # an object or a list is not a trigger, even if its JSON has `value`
    beside: str = ""  # another path that the input must have
    beside_value: str = ""  # must occur in the node at that path
    differs: Sequence[str] = ()  # the only fields of a parsed message that may be wrong
    actual: str = ""  # must occur in the output. An exception matches only if this is given
    # With this pattern deleted from every string, the output must equal the expected one.
    differs_in: str | None = None
    # For a claim on a prompt's length: the minimum and maximum number of extra tokens per triggering node.
    surplus: Sequence[int] = ()
    dropped: bool = False  # the prompt may also be shorter by the node's own text
    keeps_other_calls: bool = False  # calls may be lost, but each that is returned must be right

    def __post_init__(self) -> None:
        for pattern in (
            self.at,
            self.value,
            self.beside,
            self.beside_value,
            self.actual,
            self.differs_in or "",
        ):
            regex.compile(pattern)
        if not (self.differs or self.actual or self.surplus):
            raise ValueError("a `node` signature needs `differs`, `actual` or `surplus`")

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.at != JsonNodeSignature.at and self.without_trigger(input) == input:
            return False
        if self.surplus and isinstance(actual, int) and isinstance(expected, int):
            return actual - expected in self._allowed_token_count_differences(input)
        if isinstance(actual, dict) and isinstance(expected, dict) and self.differs:
            wrong_fields = {
                key
                for key in expected
                if _json_value_as_text(actual.get(key)) != _json_value_as_text(expected[key])
            }
            return (
                wrong_fields <= set(self.differs)
                and not (self.keeps_other_calls and any(c not in expected["calls"] for c in actual["calls"]))
                and (
                    self.differs_in is None
                    or self._join_fields_allowed_to_differ(actual)
                    == self._join_fields_allowed_to_differ(expected)
                )
                and bool(regex.search(self.actual, _json_value_as_text(actual)))
            )
        are_prompts = type(actual) is str and isinstance(expected, str)  # an exception is a subclass of str
        if (
            are_prompts
            and self.differs_in is not None
            and self._remove_ignored_text(actual) != self._remove_ignored_text(expected)
        ):
            return False
        return bool(self.actual and regex.search(self.actual, _json_value_as_text(actual)))

    def _allowed_token_count_differences(self, input: Any) -> range:
        """A template may not render every triggering node, so any one of them may count alone."""
        minimum, maximum = self.surplus
        texts = [
            _json_value_as_text(node)
            for path, node in _json_nodes_with_paths(input, "")
            if self._node_triggers_fault(path, node)
        ] or [""]
        # No text has more tokens than bytes.
        minimums = [minimum - len(text.encode()) if self.dropped else minimum for text in texts]
        return range(min(*minimums, sum(minimums)), max(maximum, maximum * len(texts)) + 1)

    def _join_fields_allowed_to_differ(self, message: dict[str, Any]) -> str:
        """Joins the fields of `differs` in order, so that text may move from one field to the next."""
        nodes = [
            pair for key in self.differs for pair in sorted(_json_nodes_with_paths(message.get(key), ""))
        ]
        leaves = [(path, node) for path, node in nodes if not isinstance(node, dict | list)]
        return "".join(path + self._remove_ignored_text(_json_value_as_text(node)) for path, node in leaves)

    def _remove_ignored_text(self, text: str) -> str:
        return regex.sub(self.differs_in, "", text)

    def _node_triggers_fault(self, path: str, node: Any) -> bool:
        if self.strings_only and not isinstance(node, str):
            return False
        return bool(regex.fullmatch(self.at, path) and regex.search(self.value, _json_value_as_text(node)))

    def without_trigger(self, input: Any) -> Any:
        """A triggering string is replaced with "a". Any other triggering node is removed."""

        def remove_triggers(node: Any, path: str) -> Any:
            if self._node_triggers_fault(path, node):
                return (
                    "a"
                    if isinstance(node, str) and not regex.search(self.value, "a")
                    else REMOVED_NODE_SENTINEL
                )
            if not isinstance(node, dict | list):
                return node
            children = {
                key: remove_triggers(child, _child_json_path(path, key))
                for key, child in _json_children(node)
            }
            kept = {key: child for key, child in children.items() if child is not REMOVED_NODE_SENTINEL}
            return kept if isinstance(node, dict) else list(kept.values())

        if self.beside and not any(
            regex.fullmatch(self.beside, path) and regex.search(self.beside_value, _json_value_as_text(node))
            for path, node in _json_nodes_with_paths(input, "")
        ):
            return input
        return remove_triggers(input, "")


def _json_value_as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _json_children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list) else []


def _child_json_path(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".")


def _json_nodes_with_paths(node: Any, path: str) -> list[tuple[str, Any]]:
    """The (path, node) pairs of a node and all its descendants."""
    descendants = (
        pair
        for key, child in _json_children(node)
        for pair in _json_nodes_with_paths(child, _child_json_path(path, key))
    )
    return [(path, node), *descendants]


@dataclass(frozen=True)
class MovedText(SignatureWithVocabulary, Signature):
    """The prompt has all of its messages' texts, but those that match `text` are in another order."""

    name = "moved_text"
    accepted_input_kinds = ("conversation", "messages")
    text: str = "(?!)"
    role: str = "user"  # the conversation must have such a message in an unusual place

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        if self.without_trigger(input) == input or type(actual) is not type(expected):
            return False
        if isinstance(actual, int):  # a length may change with the markers between two messages
            return abs(actual - expected) <= MAX_TOKENS_OF_TURN_MARKERS
        prompts = [self._text_of(prompt) for prompt in (expected, actual)]
        moved = [sorted(regex.findall(self.text, prompt)) for prompt in prompts]
        before, after = (set(regex.findall(r"\w+", regex.sub(self.text, " ", prompt))) for prompt in prompts)
        # A developer message that is moved may become a system message, and replace the default one.
        start = regex.split(self.text, prompts[0])[0] if self.role == "developer" and moved[0] else ""
        may_be_lost = {"developer", *regex.findall(r"\w+", start)}
        has_same_words = before - after <= may_be_lost and after - before <= {"system"}
        return prompts[0] != prompts[1] and moved[0] == moved[1] and has_same_words

    def _text_of(self, prompt: Any) -> str:
        return (
            prompt if isinstance(prompt, str) else self.vocabulary.to_bytes(prompt).decode(errors="replace")
        )

    def without_trigger(self, input: Any) -> Any:
        def others(messages: list[Any]) -> list[Any]:
            return [message for message in messages if message["role"] != self.role]

        if isinstance(input, list):
            return others(input[:-1]) + input[-1:]
        turns = [
            {key: value for key, value in turn.items() if key not in (self.role, "before")}
            for turn in input["turns"]
        ]
        return {key: value for key, value in input.items() if key != "after"} | {"turns": turns}


@dataclass(frozen=True)
class LostTurns(SignatureWithVocabulary, Signature):
    """The conversation starts with the assistant's turn, and the prompt has only what precedes that turn."""

    name = "lost_turns"
    accepted_input_kinds = ("conversation",)
    needs_full_reference_output = True

    def matches(self, input: Any, expected: Any, actual: Any) -> bool:
        assert self.model
        if self.without_trigger(input) == input or not isinstance(actual, int):
            return False
        preamble = regex.split(ASSISTANT_HEADER, expected["prompts"][0])[0]
        ids = oracle_of(self.model).encode(preamble, parse=True)
        # An empty user turn and the generation prompt follow.
        return ids is not None and 0 <= actual - len(ids) <= 2 * MAX_TOKENS_OF_TURN_MARKERS

    def without_trigger(self, input: Any) -> Any:
        first = [
            {key: value for key, value in turn.items() if key != "unprompted"} for turn in input["turns"][:1]
        ]
        return input | {"turns": first + input["turns"][1:]}
