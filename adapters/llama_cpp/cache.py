"""Feeds tokens through a llama-server slot. The server gets the whole prompt, and finds the cached prefix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.model import count_cached_tokens, logprob_rows, request_completion
from llm_conformance.adapters.llama_cpp.server import post
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        CacheClass,
        History,
        Logits,
    )


@operation(roles.Twin.caches)
def caches(twin: dict[str, Any], _: None) -> list[CacheClass]:
    steps = ["trim", "save", "load"]
    # ggml computes GELU with a float16 lookup table.
    f32_tolerance = 5e-3 if twin["uses_gelu"] else 1e-3
    return [
        {"name": "f32", "steps": steps, "tolerance": f32_tolerance},
        {"name": "default flags", "steps": steps, "tolerance": 5e-2, "max_tokens": 64},
    ]


@operation(roles.Twin.history, calls="POST /completion and /slots")
def history(
    twin: dict[str, Any], steps: History, cache: str, require_cache_hit: bool = False
) -> list[Logits]:
    """The server may recompute instead of reusing its cache, as for a short prompt with a sliding window."""
    import numpy as np

    if cache not in twin["ports"]:
        server = twin["start"]("-np", "1", *(twin["float32_flags"] if cache == "f32" else []))
        twin["ports"][cache] = twin["servers"].enter_context(server)
    prompt: list[int] = []
    saved_prompt: list[int] = []
    port, replies = twin["ports"][cache], []
    post(port, "/slots/0?action=erase", {})
    for step, value in steps:
        if step == "extend":
            prompt = prompt + value
            # Without id_slot, the server could restore an earlier test's prompt from its RAM cache.
            replies.append(request_completion(port, prompt, 1, cache_prompt=True, id_slot=0))
        elif step == "trim":
            prompt = prompt[:-value]
        elif step == "save":
            post(port, "/slots/0?action=save", {"filename": "slot"})
            saved_prompt = prompt
        else:
            post(port, "/slots/0?action=restore", {"filename": "slot"})
            prompt = saved_prompt
    if require_cache_hit and not any(map(count_cached_tokens, replies)):
        raise NotImplementedError("short-prompt-reuse: the server recomputed every prompt")
    return [np.array(logprob_rows(reply), np.float32) for reply in replies]


@operation(roles.Twin.cached, calls="POST /completion with cache_prompt")
def cached(twin: dict[str, Any], chunks: list[list[int]], cache: str) -> list[Logits]:
    return history(twin, [["extend", chunk] for chunk in chunks], cache, require_cache_hit=len(chunks) > 1)
