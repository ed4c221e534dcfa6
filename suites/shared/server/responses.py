"""Extracts values from a server's responses and compares them. Workers and repro scripts run this code."""

from __future__ import annotations

from typing import Any


def response_text(response: Any) -> str:
    return response["text"]


def text_and_finish_reason(response: Any) -> list[Any]:
    return [response["text"], response["finish_reason"]]


def reported_stop_string(response: Any) -> str | None:
    return response["stop_string"]


def was_refused(response: Any) -> bool:
    return response["refused"] is not None


def protocol_violations(response: Any) -> list[str]:
    return response["flaws"]


def decode_echo(response: Any, echo_words: list[str]) -> list[int | None]:
    """The last ids of the prompt, from the scripted model's echo: all low halves, then all high halves.

    None stands for a position before the start of the prompt. The list is empty if the output is not an echo.
    """
    value_of, size = {word: value for value, word in enumerate(echo_words)}, len(echo_words)
    halves = [value_of.get(word, -1) for word in f"{response['reasoning']} {response['text']}".split()]
    if len(halves) % 2 or -1 in halves:
        return []
    middle, no_token = len(halves) // 2, size // 2 - 1
    lows, highs = halves[:middle], [half % (size // 2) for half in halves[middle:]]
    return [None if high == no_token else high * size + lows[index] for index, high in enumerate(highs)]


def echoed_prompt(response: Any, echo_words: list[str]) -> Any:
    """The prompt ids that the model echoed, or the response's text if that cannot be decoded as an echo."""
    return [id for id in decode_echo(response, echo_words) if id is not None] or response["text"]


def echoed_prompt_after_prefill(response: Any, echo_words: list[str]) -> Any:
    """Like `echoed_prompt`, but skips a prefill that the server repeats before the model's output."""
    output, known = f"{response['reasoning']} {response['text']}".split(), set(echo_words)
    start = next((index for index, word in enumerate(output) if word in known), 0)
    return echoed_prompt(response | {"reasoning": "", "text": " ".join(output[start:])}, echo_words)


def echoed_prompt_length(response: Any, echo_words: list[str]) -> int | None:
    """None unless the echo reaches back to the start of the prompt."""
    ids = decode_echo(response, echo_words)
    return len(ids) - ids.count(None) if None in ids else None


def usage_counts(response: Any) -> dict[str, Any]:
    usage = response["usage"] if isinstance(response["usage"], dict) else {}
    return {name: usage.get(name) for name in ("prompt_tokens", "completion_tokens", "total_tokens")}


def text_and_usage(response: Any) -> list[Any]:
    return [response["text"], usage_counts(response)]


def texts_and_finish_reasons(responses: list[Any]) -> list[Any]:
    return [text_and_finish_reason(response) for response in responses]


def texts_finish_reasons_and_usage(responses: list[Any]) -> list[Any]:
    return [[*text_and_finish_reason(response), usage_counts(response)] for response in responses]


def is_valid_text(actual: str, expected: dict[str, Any]) -> bool:
    """Whether the text is one of the expected `texts`, apart from the `ignored` characters."""
    drop = str.maketrans("", "", expected["ignored"])
    return actual.translate(drop) in [text.translate(drop) for text in expected["texts"]]


def all_valid(actual: list[Any], expected: list[list[Any]]) -> bool:
    """`expected` lists the valid outputs for each request."""
    return len(actual) == len(expected) and all(output in expected[i] for i, output in enumerate(actual))


def prompt_tokens_match(actual: dict[str, Any], expected: int | None) -> bool:
    return expected is not None and actual["prompt_tokens"] == expected


def usage_adds_up(usage: dict[str, Any]) -> bool:
    prompt, completion, total = usage.values()
    return isinstance(prompt, int) and isinstance(completion, int) and total == prompt + completion


def completion_tokens_match(actual: list[Any], expected: dict[str, Any]) -> bool:
    _, usage = actual
    return usage_adds_up(usage) and usage["completion_tokens"] in expected["counts"]


def cached_token_counts(responses: list[Any]) -> list[int | None]:
    details = [(response["usage"] or {}).get("prompt_tokens_details") or {} for response in responses]
    return [detail.get("cached_tokens") for detail in details]


def missing_as_zero(counts: list[int | None]) -> list[int]:
    """A server may omit a count that is 0."""
    return [count or 0 for count in counts]


def prompt_tokens_unless_refused(response: Any) -> Any:
    return "refused" if response["refused"] else (response["usage"] or {}).get("prompt_tokens")


def is_one_of_or_refused(actual: Any, expected: list[int]) -> bool:
    return actual == "refused" or actual in expected


def is_longer_or_refused(actual: Any, expected: Any) -> bool:
    return bool(actual == "refused" or actual > expected)


def is_client_error(actual: int, expected: Any) -> bool:
    return 400 <= actual < 500


def prompt_tokens_or_refusal(response: Any) -> Any:
    return response["refused"] or (response["usage"] or {}).get("prompt_tokens") or 0


def is_at_least_or_refused(actual: Any, expected: int) -> bool:
    return isinstance(actual, str) or actual >= expected


def contains_none_of(actual: str, expected: list[str]) -> bool:
    return not any(text in actual for text in expected)
