"""Compares a prompt with those that the model's template allows."""

from typing import Any

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # that a message may have


def common_length(one: Any, other: Any) -> int:
    shorter = min(len(one), len(other))
    return next((at for at in range(shorter) if one[at] != other[at]), shorter)


def most_alike(sound: list[Any], actual: Any) -> Any:
    return max(sound, key=lambda each: common_length(each, actual))


def parting(sound: list[str], got: str) -> str:
    right = most_alike(sound, got)
    at = max(0, common_length(right, got) - 20)
    return (
        f"The prompt has {got[at : at + 70]!r}, where the model's own template gives {right[at : at + 70]!r}."
    )
