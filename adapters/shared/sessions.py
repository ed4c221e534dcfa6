"""What the operations of `Twin.reuse` share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        Request,
    )


def next_prompt(answers: list[Answer], request: Request) -> list[int]:
    """An earlier prompt with its completion, less the last `drop` tokens, then `add`. Never empty."""
    held = [] if (at := request.get("after")) is None else answers[at]["prompt"] + answers[at]["tokens"]
    return held[: -request.get("drop", 0) or None] + request["add"] or held[:1]


def reusable(held: list[int], prompt: list[int]) -> int:
    """How much of a prompt a cache holds. The last token is always run, to get its logits."""
    return next(n for n in reversed(range(len(prompt))) if prompt[:n] == held[:n])
