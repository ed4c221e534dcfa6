"""Helpers for the operations of `Twin.reuse`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Answer,
        SessionRequest,
    )


def next_prompt(answers: list[Answer], request: SessionRequest) -> list[int]:
    """An earlier prompt and its completion, minus the last `drop` tokens, plus `add`. Never empty."""
    index = request.get("after")
    earlier = [] if index is None else answers[index]["prompt"] + answers[index]["tokens"]
    kept = earlier[: max(len(earlier) - request.get("drop", 0), 0)]
    return (kept + request["add"]) or earlier[:1]


def reusable_prefix_length(cached_ids: list[int], prompt: list[int]) -> int:
    """How many leading prompt tokens can come from the cache. The last token always runs, for its logits."""
    return next(length for length in reversed(range(len(prompt))) if prompt[:length] == cached_ids[:length])
