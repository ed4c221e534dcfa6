"""What the operations of `cache.reuse` share.

A session is `{"requests": [...], "generate": n, "options": {...}, "sampling": {...}}`. `sampling`
changes what is generated, so the cold run has it too. `options` must change nothing, so the cold
run has none. Both hold the runtime's own names, from the traits of the same names.

An operation returns an answer for each request: the `prompt`, the greedy `tokens`, a row of
`scores` for each token (None where the runtime reports none), and how many tokens it `reused`.
An option in the trait `effects` must change an answer's scores, or its `passes`: any record of the
work that was done, such as the size of each forward pass.
"""

from __future__ import annotations

from typing import Any


def next_prompt(answers: list[dict[str, Any]], request: dict[str, Any]) -> list[int]:
    """An earlier prompt with its completion, less the last `drop` tokens, then `add`. Never empty."""
    held = [] if (at := request.get("after")) is None else answers[at]["prompt"] + answers[at]["tokens"]
    return held[: -request.get("drop", 0) or None] + request["add"] or held[:1]


def reusable(held: list[int], prompt: list[int]) -> int:
    """How much of a prompt a cache holds. The last token is always run, to get its scores."""
    return next(n for n in reversed(range(len(prompt))) if prompt[:n] == held[:n])


def last_reused(answers: list[dict[str, Any]]) -> int:
    return answers[-1]["reused"]


def less_last_option(session: dict[str, Any]) -> dict[str, Any]:
    group = "sampling" if session["sampling"] else "options"
    return session | {group: dict(list(session[group].items())[:-1])}
