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
    return last_rows(loaded, asked, oracle, **options)


def recompute_batch(loaded: Any, steps: list[Any], oracle: Function, **options: Any) -> list[Any]:
    rows: list[list[int]] = []
    asked = []
    for step, value in steps:
        if step == "extend":
            rows = [held + more for held, more in zip(rows or [[]] * len(value), value, strict=True)]
            asked += [(held, len(value[0])) for held in rows]
        elif step == "extract":
            asked.append((rows[value[0]] + value[1], len(value[1])))
        elif step == "merge":
            rows += [[token for chunk in chunks for token in chunk] for chunks in value]
        elif step == "trim":
            rows = [held[:-value] for held in rows]
        else:
            rows = (
                [rows[at // value] for at in range(value * len(rows))]
                if step == "repeat"
                else [rows[at] for at in value]
            )
    return last_rows(loaded, asked, oracle, **options)


def last_rows(loaded: Any, asked: list[Any], oracle: Function, **options: Any) -> list[Any]:
    """For each (tokens, count), the last rows of a pass. A pass with all rows serves its prefixes too."""
    passes: list[tuple[list[int], Any]] = []
    results = []
    for held, count in reversed(asked):
        found = [rows for tokens, rows in passes if tokens[: len(held)] == held and len(rows) == len(tokens)]
        if not found:
            passes.append((held, oracle(loaded, held, **options)))
        results.append((found or [passes[-1][1]])[0][: len(held)][-count:])
    return results[::-1]


def pass_by_pass(loaded: Any, chunks: list[list[int]], oracle: Function) -> list[Any]:
    """Each chunk's rows, from a pass that ends with it."""
    ends = range(1, len(chunks) + 1)
    return [recompute(loaded, chunks[:end], oracle)[-1] for end in ends]


def recompute_answer(loaded: Any, case: dict[str, Any], oracle: Function) -> dict[str, Any]:
    """Greedy generation for a batch's or a session's first prompt, with one whole pass for each token."""
    prompt = case["prompts"][0] if "prompts" in case else case["requests"][0]["add"]
    tokens: list[int] = []
    logits = []
    for _ in range(case["generate"]):
        logits.append(oracle(loaded, prompt + tokens)[-1])
        tokens.append(int(logits[-1].argmax()))
    return {"prompt": prompt, "tokens": tokens, "logits": logits}


def put_first(chunks: list[list[int]], tokens: list[int]) -> list[list[int]]:
    return [tokens, *chunks]


def some_columns(results: list[Any]) -> list[Any]:
    """A real vocabulary's logits are too many to pass around, and a cache's fault shows in all of them."""
    return [rows[:, :1024] for rows in results]


def last_reused(answers: list[dict[str, Any]]) -> int:
    return answers[-1]["reused"] if answers else 0


def counts_reused(answers: list[dict[str, Any]]) -> list[int]:
    return [answer["reused"] for answer in answers]


def without_options(case: dict[str, Any]) -> dict[str, Any]:
    return case | {"options": {}}


def less_last_option(session: dict[str, Any]) -> dict[str, Any]:
    group = "sampling" if session["sampling"] else "options"
    return session | {group: dict(list(session[group].items())[:-1])}
