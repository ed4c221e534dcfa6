"""Plain functions that the rules on files put before and after an operation. Repro scripts show them."""

from __future__ import annotations

from typing import Any


def instead(_: Any, value: Any) -> Any:
    """Lets the two sides of a claim read different places."""
    return value


def or_default(value: Any, default: Any) -> Any:
    return default if value is None else value


def plus(number: int, more: int) -> int:
    return number + more


def after_answer(prompt: str) -> str:
    return prompt.rpartition("Answer")[2]


def after_question(prompt: str) -> str:
    return prompt.rpartition("Question")[2]


def rows_in(shape: list[int] | None) -> int | None:
    return shape[0] if shape else None


def layer_numbers(names: list[str], prefix: str) -> list[int]:
    return sorted({int(name.removeprefix(prefix).partition(".")[0]) for name in names})


def renamed(name: str, names: dict[str, str]) -> str:
    return names.get(name, name)
