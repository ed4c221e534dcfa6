"""Starts llama-server on a tiny test model, and requests logits from it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.llama_cpp.server import post, program_output, serve
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Logits,
    )

TWIN_FLAGS = ["-c", "2048", "-t", "1"]


def flags_for_build(program: Path) -> dict[str, list[str]]:
    """This build's flags for float32 attention, and for using a draft model."""
    usage = program_output(program, "--help")
    float32_flags = ["-ctk", "f32", "-ctv", "f32"]
    if "--flash-attn [on" in usage:
        float32_flags += ["-fa", "off"]
    # By default the server drafts only high-probability tokens, and a random model has none.
    draft_flags = ["--draft-p-min", "0", "--device-draft", "none"]
    # New builds load a draft model, but use it only if --spec-type is given (ggml-org/llama.cpp#25345).
    if "draft-simple" in usage:
        draft_flags += ["--spec-type", "draft-simple"]
    return {"float32_flags": float32_flags, "draft_flags": draft_flags}


@contextlib.contextmanager
def start_twin_servers(
    program: Path, gguf: Path, float32_flags: list[str], draft_flags: list[str], uses_gelu: bool
) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as servers:
        # Start a server now, so that a GGUF that cannot be loaded is not blamed on the first input.
        common_flags = [*TWIN_FLAGS, "--slot-save-path", "$STATE"]
        ports = {"uncached": servers.enter_context(serve(program, gguf, common_flags + float32_flags))}
        start = lambda *flags: serve(program, gguf, [*common_flags, *flags])  # noqa: E731
        yield {
            "start": start,
            "float32_flags": float32_flags,
            "draft_flags": draft_flags,
            "servers": servers,
            "ports": ports,
            "uncached_logits": {},
            "gguf": gguf,
            "uses_gelu": uses_gelu,
        }


def request_completion(port: int, prompt: Any, count: int, **options: Any) -> Any:
    """Generate exactly `count` greedy tokens, with every id's log probability before sampling."""
    body = {"temperature": 0, "ignore_eos": True, "n_probs": 1000, "return_tokens": True}
    return post(port, "/completion", {"prompt": prompt, "n_predict": count, **body, **options})


def logprob_rows(reply: dict[str, Any]) -> list[list[float]]:
    """One row per generated token, in id order. The server leaves the row of a drafted token empty."""
    steps = [step["top_logprobs"] for step in reply["completion_probabilities"]]
    return [[entry["logprob"] for entry in sorted(step, key=lambda entry: entry["id"])] for step in steps]


def count_cached_tokens(reply: dict[str, Any]) -> int:
    """Equals `timings.cache_n`, which old builds lack. `tokens_cached` is the slot's size afterwards."""
    return reply["tokens_evaluated"] - reply["timings"]["prompt_n"]


@operation(roles.Twin.uncached, calls="POST /completion")
def uncached(twin: dict[str, Any], tokens: list[int]) -> Logits:
    import numpy as np

    # A request gives only the last row, so the oracle asks for the same prefixes again and again.
    known, key = twin["uncached_logits"], tuple(tokens)
    if key not in known:
        # This uses a separate server, because a request without `cache_prompt` still overwrites its slot.
        reply = request_completion(twin["ports"]["uncached"], tokens, 1, cache_prompt=False)
        known[key] = np.array(logprob_rows(reply), np.float32)
    return known[key]
