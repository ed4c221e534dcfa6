"""Compares a prompt with the valid prompts that the model's template allows."""

from typing import Any

MESSAGE_REASONING_FIELD_NAMES = (
    "reasoning_content",
    "thinking",
    "reasoning",
)  # where a message may hold its reasoning


def common_prefix_length(one: Any, other: Any) -> int:
    shorter = min(len(one), len(other))
    return next((index for index in range(shorter) if one[index] != other[index]), shorter)


def with_longest_common_prefix(candidates: list[Any], actual: Any) -> Any:
    """The common suffix breaks ties, since valid prompts may differ only after the first mistake."""
    return max(
        candidates,
        key=lambda each: (common_prefix_length(each, actual), common_prefix_length(each[::-1], actual[::-1])),
    )


def describe_prompt_difference(valid_prompts: list[str], actual: str) -> str:
    """A sentence that shows where a prompt first differs from the closest valid one."""
    expected = with_longest_common_prefix(valid_prompts, actual)
    start = max(0, common_prefix_length(expected, actual) - 20)
    excerpt = slice(start, start + 70)
    return (
        f"The prompt has {actual[excerpt]!r} where the model's chat template renders {expected[excerpt]!r}."
    )
