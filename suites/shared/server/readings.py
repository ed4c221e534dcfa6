"""What a claim reads of a server's reply, and how it compares that. Workers and scripts run these."""

from __future__ import annotations

from typing import Any


def text_of(reply: Any) -> str:
    return reply["text"]


def ending_of(reply: Any) -> list[Any]:
    return [reply["text"], reply["finish_reason"]]


def flaws_of(reply: Any) -> list[str]:
    return reply["flaws"]


def spelled_ids(reply: Any, words: list[str]) -> list[int | None]:
    """The last ids of a prompt, from the scripted model's answer: all low halves, and then all high ones.

    None stands for a place before the prompt began. An answer that is no spelling gives nothing.
    """
    value, size = {word: half for half, word in enumerate(words)}, len(words)
    halves = [value.get(word, -1) for word in f"{reply['reasoning']} {reply['text']}".split()]
    if len(halves) % 2 or -1 in halves:
        return []
    lows, highs = halves[: len(halves) // 2], [half % (size // 2) for half in halves[len(halves) // 2 :]]
    return [None if high == size // 2 - 1 else high * size + lows[at] for at, high in enumerate(highs)]


def prompt_of(reply: Any, words: list[str]) -> Any:
    """The ids that the model received, as far back as it spelled them."""
    return [id for id in spelled_ids(reply, words) if id is not None] or reply["text"]


def continued_prompt_of(reply: Any, words: list[str]) -> Any:
    """A server may repeat a prefill before what the model said."""
    said, known = f"{reply['reasoning']} {reply['text']}".split(), set(words)
    start = next((at for at, word in enumerate(said) if word in known), 0)
    return prompt_of(reply | {"reasoning": "", "text": " ".join(said[start:])}, words)


def prompt_length(reply: Any, words: list[str]) -> int | None:
    """None unless the model spelled its prompt from the beginning."""
    ids = spelled_ids(reply, words)
    return len(ids) - ids.count(None) if None in ids else None


def counts_of(reply: Any) -> dict[str, Any]:
    usage = reply["usage"] if isinstance(reply["usage"], dict) else {}
    return {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def text_and_counts_of(reply: Any) -> list[Any]:
    return [reply["text"], counts_of(reply)]


def endings_of(replies: list[Any], counts: bool = False) -> list[Any]:
    return [ending_of(reply) + [counts_of(reply)] * counts for reply in replies]


def one_of_texts(actual: str, expected: dict[str, Any]) -> bool:
    """`ignored` has the characters in which sound answers to this script differ."""
    drop = str.maketrans("", "", expected["ignored"])
    return actual.translate(drop) in [text.translate(drop) for text in expected["texts"]]


def each_one_of(actual: list[Any], expected: list[list[Any]]) -> bool:
    return len(actual) == len(expected) and all(each in expected[at] for at, each in enumerate(actual))


def counts_prompt(actual: dict[str, Any], expected: int | None) -> bool:
    return expected is not None and actual["prompt_tokens"] == expected


def adds_up(counts: dict[str, Any]) -> bool:
    prompt, completion, total = counts.values()
    return isinstance(prompt, int) and isinstance(completion, int) and total == prompt + completion


def counts_completion(actual: list[Any], expected: dict[str, Any]) -> bool:
    return adds_up(actual[1]) and actual[1]["completion_tokens"] in expected["counts"]


def cached_counts(replies: list[Any]) -> list[int | None]:
    return [
        ((each["usage"] or {}).get("prompt_tokens_details") or {}).get("cached_tokens") for each in replies
    ]


def zero_for_none(counts: list[int | None]) -> list[int]:
    """A server may leave out a count that is 0."""
    return [count or 0 for count in counts]
