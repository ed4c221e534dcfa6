"""Checks the forward passes of a generation run, and the counts that it reports.

The model verifies every draft, so a wrong draft or chunk leaves the tokens right and only costs time. Repro
scripts include this code.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from llm_conformance.suites.shared.prompts import common_prefix_length

LOOKUP_NGRAM_SIZE = 2  # transformers' default


def lookup_drafts(ids: list[int], size: int) -> list[list[int]]:
    """What follows each earlier occurrence of the longest n-gram that `ids` ends with."""
    for width in range(LOOKUP_NGRAM_SIZE, 0, -1):
        ends = [end for end in range(width, len(ids)) if ids[end - width : end] == ids[-width:]]
        if ends:
            return [ids[end : end + size] for end in ends]
    return [[]]


def pass_problems(output: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    """The draft model "by_token" is the model itself, except that it is wrong after a multiple of 3."""
    ids, known, cached = output["prompt"] + output["tokens"], len(output["prompt"]), 0
    chunk = options.get("prefill_chunk_size", options.get("prefill_step_size", known))
    size = options.get("num_assistant_tokens", options.get("num_draft_tokens", 0))
    for fed in output["fed"]:
        if known >= len(ids):  # a runtime may run one pass ahead
            return
        new, draft = fed[: known - cached], fed[known - cached :]
        if new != ids[cached : min(known, cached + chunk)][: len(new)] or len(new) > chunk:
            yield f"feeds {fed} after {cached} cached tokens, but should feed {ids[cached:known][:chunk]}"
        cached += len(new)
        if cached < known:
            continue
        accepted, room = common_prefix_length(draft, ids[known:]), len(ids) - known - 1
        if "prompt_lookup_num_tokens" in options:
            valid = lookup_drafts(ids[:known], options["prompt_lookup_num_tokens"])
            if draft[:room] not in [each[:room] for each in valid]:
                yield f"drafts {draft} after {ids[:known]}, but should draft {valid[0]}"
        else:
            right = len(list(takewhile(lambda id: id % 3, ids[known - 1 : -1][:size])))
            if min(len(draft), room) != min(size, room) or min(accepted, room) != min(right, room):
                yield (
                    f"drafts {draft} after {ids[:known]}, but its draft model should give {size} tokens "
                    f"that start with {ids[known : known + right]}"
                )
        if options.get("num_assistant_tokens_schedule") == "heuristic":
            size = size + 2 if accepted == len(draft) else max(size - 1, 1)
        known, cached = known + accepted + 1, cached + accepted


def problems(output: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    """Each is a predicate whose subject is the runtime's call."""
    if "fed" in output:
        yield from pass_problems(output, options)
    for key, count in ("prompt_counts", len(output["prompt"])), ("token_counts", len(output["tokens"])):
        for name, reported in output.get(key, {}).items():
            if reported != count:
                yield f"reports {reported} as {name}, which should be {count}"


def passes_are_right(actual: list[dict[str, Any]], options: dict[str, Any]) -> bool:
    return not any(problem for output in actual for problem in problems(output, options))
