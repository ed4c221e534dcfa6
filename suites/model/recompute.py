"""The oracle of the cache properties, which is the same runtime run from scratch, and steps around it.

These run in a worker and are shown in repro scripts. `oracle` is one of the adapter's operations.
It gives a row of logits for every token, or for the last one alone.
"""

from typing import Any

from llm_conformance.adapters.protocol import Function


def recompute(loaded: Any, chunks: list[list[int]], oracle: Function, **options: Any) -> list[Any]:
    tokens = [token for chunk in chunks for token in chunk]
    whole, results, end = oracle(loaded, tokens, **options), [], 0
    for chunk in chunks:
        end += len(chunk)
        rows = whole[:end] if len(whole) == len(tokens) else oracle(loaded, tokens[:end], **options)
        results.append(rows[-len(chunk) :])
    return results


def recompute_history(loaded: Any, steps: list[Any], oracle: Function, **options: Any) -> list[Any]:
    held: list[int] = []
    others, asked = [], []
    for step, value in steps:
        if step == "extend":
            held = held + value
            asked.append((held, len(value)))
        elif step in ("trim", "reset"):
            held = held[:-value] if value else []
        elif step == "save":
            saved = held
        elif step == "load":
            held = saved
        else:
            others.append(held)
            held = others.pop(0) if step == "switch" else held
    passed: list[int] = []
    rows: Any = []
    results = []
    for held, size in reversed(asked):  # a pass with a row for each token serves its prefixes too
        if passed[: len(held)] != held or len(rows) != len(passed):
            passed, rows = held, oracle(loaded, held, **options)
        results.append(rows[: len(held)][-size:])
    return results[::-1]


def recompute_answer(loaded: Any, case: dict[str, Any], oracle: Function) -> dict[str, Any]:
    """Greedy generation for a batch's or a session's first prompt, with one whole pass for each token."""
    prompt = case["prompts"][0] if "prompts" in case else case["requests"][0]["add"]
    tokens: list[int] = []
    logits = []
    for _ in range(case["generate"]):
        logits.append(oracle(loaded, prompt + tokens)[-1])
        tokens.append(int(logits[-1].argmax()))
    return {"tokens": tokens, "logits": logits}


def put_first(chunks: list[list[int]], tokens: list[int]) -> list[list[int]]:
    return [tokens, *chunks]


def some_columns(results: list[Any]) -> list[Any]:
    """A real vocabulary's logits are too many to pass around, and a cache's fault shows in all of them."""
    return [rows[:, :1024] for rows in results]


def last_reused(answers: list[dict[str, Any]]) -> int:
    return answers[-1]["reused"]


def less_last_option(session: dict[str, Any]) -> dict[str, Any]:
    group = "sampling" if session["sampling"] else "options"
    return session | {group: dict(list(session[group].items())[:-1])}
