"""Small functions that the rules on files run before or after an operation. Repro scripts include them."""

from __future__ import annotations

from typing import Any


def replace_input_with_constant(_: Any, value: Any) -> Any:
    """Lets the actual and the expected value of a claim come from different settings."""
    return value


def default_if_none(value: Any, default: Any) -> Any:
    return default if value is None else value


def add_to_row_count(rows: int, extra: int) -> int:
    return rows + extra


def text_after_assistant_message(prompt: str) -> str:
    return prompt.rpartition("Answer")[2]


def text_after_user_message(prompt: str) -> str:
    return prompt.rpartition("Question")[2]


def first_dimension(shape: list[int] | None) -> int | None:
    return shape[0] if shape else None


def layer_numbers(names: list[str], prefix: str) -> list[int]:
    return sorted({int(name.removeprefix(prefix).partition(".")[0]) for name in names})


def map_tensor_name(name: str, names: dict[str, str]) -> str:
    return names.get(name, name)
