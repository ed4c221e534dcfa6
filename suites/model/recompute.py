"""Computes the expected logits of the cache properties with the same runtime and no cache.

This code runs in a worker and is copied into repro scripts. `oracle` is one of the adapter's operations. It
returns a row of logits for every token, or only for the last one. Results and ledger entries store the
names of the pipeline steps that take `loaded`, so those must not be renamed.
"""

from typing import Any

from llm_conformance.adapters.protocol import Function


def recompute(loaded: Any, chunks: list[list[int]], oracle: Function, **options: Any) -> list[Any]:
    """The logits of each chunk, from a pass over the whole prompt."""
    tokens = [token for chunk in chunks for token in chunk]
    whole, results, end = oracle(loaded, tokens, **options), [], 0
    for chunk in chunks:
        end += len(chunk)
        rows = whole[:end] if len(whole) == len(tokens) else oracle(loaded, tokens[:end], **options)
        results.append(rows[-len(chunk) :])
    return results


def recompute_history(loaded: Any, steps: list[Any], oracle: Function, **options: Any) -> list[Any]:
    """The logits of each `extend`, from a pass over all tokens that the cache should hold by then."""
    tokens: list[int] = []
    forks, queries = [], []
    for step, value in steps:
        if step == "extend":
            tokens = tokens + value
            queries.append((tokens, len(value)))
        elif step in ("trim", "reset"):
            tokens = tokens[:-value] if value else []
        elif step == "save":
            saved = tokens
        elif step == "load":
            tokens = saved
        else:
            forks.append(tokens)
            tokens = forks.pop(0) if step == "switch" else tokens
    return compute_last_logits(loaded, queries, oracle, **options)


def recompute_batch(loaded: Any, steps: list[Any], oracle: Function, **options: Any) -> list[Any]:
    """The logits of each row at each `extend` or `extract`, from a pass over that row alone."""
    rows: list[list[int]] = []
    queries = []
    for step, value in steps:
        if step == "extend":
            rows = [row + new for row, new in zip(rows or [[]] * len(value), value, strict=True)]
            queries += [(row, len(value[0])) for row in rows]
        elif step == "extract":
            queries.append((rows[value[0]] + value[1], len(value[1])))
        elif step == "merge":
            rows += [[token for chunk in chunks for token in chunk] for chunks in value]
        elif step == "trim":
            rows = [row[:-value] for row in rows]
        elif step == "repeat":
            rows = [row for row in rows for _ in range(value)]
        else:
            rows = [rows[index] for index in value]
    return compute_last_logits(loaded, queries, oracle, **options)


def compute_last_logits(loaded: Any, queries: list[Any], oracle: Function, **options: Any) -> list[Any]:
    """For each (tokens, count), the last `count` rows of logits. A full pass also covers its prefixes."""
    passes: list[tuple[list[int], Any]] = []
    results = []
    for tokens, count in reversed(queries):
        rows = next(
            (out for ids, out in passes if ids[: len(tokens)] == tokens and len(out) == len(ids)), None
        )
        if rows is None:
            rows = oracle(loaded, tokens, **options)
            passes.append((tokens, rows))
        results.append(rows[: len(tokens)][-count:])
    return results[::-1]


def pass_by_pass(loaded: Any, chunks: list[list[int]], oracle: Function) -> list[Any]:
    """The logits of each chunk, from a pass that ends with that chunk and so cannot see later tokens."""
    return [recompute(loaded, chunks[:end], oracle)[-1] for end in range(1, len(chunks) + 1)]


def recompute_answer(loaded: Any, case: dict[str, Any], oracle: Function) -> dict[str, Any]:
    """Greedy decoding of the case's first prompt, with a full uncached pass for each token."""
    prompt = case["prompts"][0] if "prompts" in case else case["requests"][0]["add"]
    tokens: list[int] = []
    logits = []
    for _ in range(case["generate"]):
        logits.append(oracle(loaded, prompt + tokens)[-1])
        tokens.append(int(logits[-1].argmax()))
    return {"prompt": prompt, "tokens": tokens, "logits": logits}


def prepend_chunk(chunks: list[list[int]], tokens: list[int]) -> list[list[int]]:
    return [tokens, *chunks]


def truncate_vocabulary(results: list[Any]) -> list[Any]:
    """A real vocabulary has too many logits to transfer, and a cache bug affects all of them."""
    return [rows[:, :1024] for rows in results]


def last_reused_count(outputs: list[dict[str, Any]]) -> int:
    return outputs[-1]["reused"] if outputs else 0


def reused_token_counts(outputs: list[dict[str, Any]]) -> list[int]:
    return [output["reused"] for output in outputs]


def generated_tokens(outputs: list[dict[str, Any]]) -> list[list[int]]:
    return [output["tokens"] for output in outputs]


def count_sampled_tokens(outputs: list[dict[str, Any]]) -> int:
    """How many tokens were not the most likely one."""
    steps = [step for output in outputs for step in zip(output["tokens"], output["logits"], strict=False)]
    return sum(bool(row[token] < max(row)) for token, row in steps if len(row))


def without_options(case: dict[str, Any]) -> dict[str, Any]:
    return case | {"options": {}}


def without_last_option(session: dict[str, Any]) -> dict[str, Any]:
    group = "sampling" if session["sampling"] else "options"
    return session | {group: dict(list(session[group].items())[:-1])}
