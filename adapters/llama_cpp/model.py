"""A twin in llama-server: how it is started, and asked for logits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.llama_cpp.server import output_of, post, serve
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Logits,
    )
    from llm_conformance.fixtures.model import Model

GGUF_NOTE = "llama.cpp ran a float32 GGUF of this project's making."


@provides(roles.Twin)
def twin(model: Model, context: Context, seed: int = 0, scale: int = 1, dtype: str | None = None) -> Load:

    from llm_conformance.adapters.shared import twins
    from llm_conformance.fixtures.assets import Built
    from llm_conformance.fixtures.twins import gguf_copy, rope
    from llm_conformance.fixtures.twins.checkpoint import read_twin_config

    if context.real_weights:
        raise Unsupported("llama.cpp is judged on twins only, since real weights would need converting")
    if (context.device, dtype or context.dtype) != ("cpu", "float32"):
        raise Unsupported("llama.cpp is judged on the CPU, with float32 weights")
    folder, notes = twins.checkpoint(model, context, seed, scale)
    config = read_twin_config(folder.path)
    if rope.scaling_type(config) not in rope.SCALING_TYPES:
        raise Unsupported(f"a twin's GGUF cannot have {rope.scaling_type(config)} RoPE scaling")
    arguments = {
        "program": context.program,
        "gguf": Built(gguf_copy.write_twin_gguf, {"twin": folder}, rides_along=True) / gguf_copy.FILE_NAME,
        **context.call(spelled_flags, program=context.program),
        "model_type": config["model_type"],
    }
    return Load(open_twin, arguments, (*notes, GGUF_NOTE), memoize=True)


def spelled_flags(program: Path) -> dict[str, list[str]]:
    """The flags that keep attention in float32, and those that a draft model needs, in this build."""
    usage = output_of(program, "--help")
    exact = ["-ctk", "f32", "-ctv", "f32", *(["-fa", "off"] if "--flash-attn [on" in usage else [])]
    # By default the server drafts only tokens that it is sure of, and a twin is sure of none.
    drafting = ["--draft-p-min", "0", "--device-draft", "none"]
    # New builds load a draft model, and use it only if its kind is named (ggml-org/llama.cpp#25345).
    return {
        "exact": exact,
        "drafting": drafting + ["--spec-type", "draft-simple"] * ("draft-simple" in usage),
    }


@contextlib.contextmanager
def open_twin(
    program: Path, gguf: Path, exact: list[str], drafting: list[str], model_type: str
) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as servers:
        # A GGUF that does not load must fail here, and not as a finding on the first input.
        common = ["-c", "2048", "-t", "1", "--slot-save-path", "$STATE"]
        ports = {"cold": servers.enter_context(serve(program, gguf, common + exact))}
        start = lambda *flags: serve(program, gguf, [*common, *flags])  # noqa: E731
        yield {
            "start": start,
            "exact": exact,
            "drafting": drafting,
            "servers": servers,
            "ports": ports,
            "gguf": gguf,
            "type": model_type,
        }


def complete(port: int, prompt: Any, count: int, **options: Any) -> Any:
    """Exactly `count` greedy tokens, with every log probability before sampling."""
    body = {"temperature": 0, "ignore_eos": True, "n_probs": 1000, "return_tokens": True}
    return post(port, "/completion", {"prompt": prompt, "n_predict": count, **body, **options})


def logprobs(reply: dict[str, Any]) -> list[list[float]]:
    """A row for each generated token. The server leaves it empty for a token that it drafted."""
    steps = [step["top_logprobs"] for step in reply["completion_probabilities"]]
    return [[entry["logprob"] for entry in sorted(step, key=lambda entry: entry["id"])] for step in steps]


def reused(reply: dict[str, Any]) -> int:
    """`timings.cache_n`, which old builds lack. `tokens_cached` is only what the slot holds afterwards."""
    return reply["tokens_evaluated"] - reply["timings"]["prompt_n"]


@operation(roles.Twin.uncached, calls="POST /completion")
def uncached(twin: dict[str, Any], tokens: list[int]) -> Logits:
    import numpy as np

    # On a server of its own: a request without `cache_prompt` still overwrites its slot.
    return np.array(logprobs(complete(twin["ports"]["cold"], tokens, 1, cache_prompt=False)), np.float32)
