"""Feed tokens through a slot of llama-server, which is sent the whole prompt and finds the prefix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.model import complete, logprobs, reused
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
    # ggml looks Gemma's GELU up in a float16 table.
    exact = 5e-3 if twin["type"].startswith("gemma") else 1e-3
    return [
        {"name": "f32", "steps": steps, "tolerance": exact},
        {"name": "default flags", "steps": steps, "tolerance": 5e-2, "max_tokens": 64},
    ]


@operation(roles.Twin.history, calls="POST /completion and /slots")
def history(twin: dict[str, Any], steps: History, cache: str, must_hit: bool = False) -> list[Logits]:
    """The server may refuse a step by recomputing, as it does for a short prompt under a sliding window."""
    import numpy as np

    if cache not in twin["ports"]:
        server = twin["start"]("-np", "1", *(twin["exact"] if cache == "f32" else []))
        twin["ports"][cache] = twin["servers"].enter_context(server)
    held: list[int] = []
    port, saved, replies = twin["ports"][cache], held, []
    post(port, "/slots/0?action=erase", {})
    for step, value in steps:
        if step == "extend":
            held = held + value
            # Naming the slot keeps the prompts of earlier cases from coming back out of RAM.
            replies.append(complete(port, held, 1, cache_prompt=True, id_slot=0))
        elif step == "trim":
            held = held[:-value]
        else:
            post(port, f"/slots/0?action={'save' if step == 'save' else 'restore'}", {"filename": "slot"})
            held = saved = held if step == "save" else saved
    if must_hit and not any(map(reused, replies)):
        raise NotImplementedError("short-prompt-reuse: the server recomputed every prompt")
    return [np.array(logprobs(reply), np.float32) for reply in replies]


@operation(roles.Twin.cached, calls="POST /completion with cache_prompt")
def cached(twin: dict[str, Any], chunks: list[list[int]], cache: str) -> list[Logits]:
    return history(twin, [["extend", chunk] for chunk in chunks], cache, must_hit=len(chunks) > 1)
