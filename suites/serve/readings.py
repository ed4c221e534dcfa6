"""What a claim reads of a server's reply, and how it compares that. Repro scripts show these."""

from typing import Any

from llm_conformance.fixtures.scripted.words import spelled_ids


def text_of(reply: Any) -> str:
    return reply["text"]


def ending_of(reply: Any) -> list[Any]:
    return [reply["text"], reply["finish_reason"]]


def flaws_of(reply: Any) -> list[str]:
    return reply["flaws"]


def prompt_of(reply: Any, words: list[str]) -> Any:
    """The ids that the model received, as far back as it spelled them."""
    ids = spelled_ids(reply["reasoning"] + " " + reply["text"], words)
    return [id for id in ids if id is not None] if isinstance(ids, list) else reply["text"]


def prompt_length(reply: Any, words: list[str]) -> int | None:
    """None unless the model spelled its prompt from the beginning."""
    ids = spelled_ids(reply["reasoning"] + " " + reply["text"], words)
    return len(ids) - ids.count(None) if isinstance(ids, list) and None in ids else None


def counts_of(reply: Any) -> dict[str, Any]:
    usage = reply["usage"] if isinstance(reply["usage"], dict) else {}
    return {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def answers_of(replies: list[Any], counts: bool = False) -> list[Any]:
    return [ending_of(reply) + [counts_of(reply)] * counts for reply in replies]


def one_of_texts(actual: str, expected: dict[str, Any]) -> bool:
    """`ignored` has the characters in which sound answers to this script differ."""
    drop = str.maketrans("", "", expected["ignored"])
    return actual.translate(drop) in [text.translate(drop) for text in expected["texts"]]


def each_one_of(actual: list[Any], expected: list[list[Any]]) -> bool:
    return len(actual) == len(expected) and all(each in expected[at] for at, each in enumerate(actual))


def counts_prompt(actual: dict[str, Any], expected: int | None) -> bool:
    return expected is None or actual["prompt_tokens"] == expected


def counts_completion(actual: dict[str, Any], expected: list[int]) -> bool:
    prompt, completion, total = actual.values()
    return completion in expected and isinstance(prompt, int) and total == prompt + completion
