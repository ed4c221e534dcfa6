"""Releases of transformers in which the caller makes the cache and tells each pass its positions.

A replacement has the name of what it replaces, so that a stored case finds its call in any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers import cache as todays
from llm_conformance.adapters.transformers.cache import trim

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from llm_conformance.adapters.values import (
        BatchHistory,
        CacheClass,
        History,
        Logits,
    )


def takes_cache_position(_: object) -> bool:
    import inspect

    from transformers import LlamaModel

    return "cache_position" in inspect.signature(LlamaModel.forward).parameters


@operation(roles.Twin.caches, when=takes_cache_position, replaces=todays.caches)
def caches(model: PreTrainedModel, _: None) -> list[CacheClass]:
    """The quantized caches of these releases need packages of their own, and each pass gets its positions."""
    offered = [each for each in todays.caches(model, None) if each["name"] in ("default", "static")]
    # Where the default is a hybrid of static layers, a plain static cache is not meant for the model.
    return offered[:1] if is_hybrid(model) else offered


def is_hybrid(model: PreTrainedModel) -> bool:
    return getattr(model.config, "cache_implementation", None) in ("hybrid", "hybrid_chunked")


def cache_like_generate(model: PreTrainedModel, kind: str, room: int) -> Any:
    """Left to itself, an old model returns tuples, or a cache with no room, or none."""
    import sys

    import transformers

    size = {"max_batch_size": 1, "max_cache_len": room, "device": model.device, "dtype": model.dtype}
    module = vars(sys.modules[type(model).__module__])
    if kind == "static":
        return transformers.StaticCache(config=model.config, **size)
    if hybrid := is_hybrid(model) and module.get("HybridChunkedCache", module.get("HybridCache")):
        # Its sliding layers would be cut to `room`.
        size["max_cache_len"] = max(room, getattr(model.config, "sliding_window", None) or 0)
        return hybrid(config=model.config, **size)
    for name, own in module.items():
        if name.endswith("DynamicCache") and "Hybrid" in name:  # attention beside recurrent layers
            return own(model.config, 1, model.dtype, device=model.device)
    if getattr(model, "_supports_cache_class", False):
        return transformers.DynamicCache()
    return None


def feed_at(model: PreTrainedModel, tokens: list[int], cache: Cache, start: int) -> Any:
    import inspect

    import torch

    names = inspect.signature(model.forward).parameters
    name = next((n for n in ("cache_params", "state") if n in names), "past_key_values")
    inputs = {name: cache}
    if "cache_position" in names and cache is not None:
        inputs["cache_position"] = torch.arange(start, start + len(tokens), device=model.device)
    output = model(torch.tensor([tokens], device=model.device), use_cache=True, **inputs)
    if output.get(name) is None:
        raise NotImplementedError("cache-output")
    return output.logits[0].float().cpu().numpy(), output[name]


@operation(roles.Twin.cached, when=takes_cache_position, replaces=todays.cached)
def cached(model: PreTrainedModel, chunks: list[list[int]], cache: str) -> list[Logits]:
    state, held, results = cache_like_generate(model, cache, room=sum(map(len, chunks)) + 3), 0, []
    for chunk in chunks:
        logits, state = feed_at(model, chunk, state, held)
        results.append(logits)
        held += len(chunk)
    return results


@operation(roles.Twin.one_pass, when=takes_cache_position, replaces=todays.one_pass)
def one_pass(model: PreTrainedModel, tokens: list[int], cache: str) -> Logits:
    return cached(model, [tokens], cache)[0]


@operation(roles.Twin.history, when=takes_cache_position, replaces=todays.history)
def history(model: PreTrainedModel, steps: History, cache: str) -> list[Logits]:
    import copy

    room = sum(len(value) for step, value in steps if step == "extend")
    state, held, others, results = cache_like_generate(model, cache, room), 0, [], []
    for step, value in steps:
        if step == "extend":
            logits, state = feed_at(model, value, state, held)
            results.append(logits)
            held += len(value)
        elif step in ("fork", "switch"):
            others.append((state, held))
            state, held = (copy.deepcopy(state), held) if step == "fork" else others.pop(0)
        elif step == "reset" and getattr(state, "is_compileable", cache == "static"):
            state.reset()  # which zeroes a cache, and so empties only one of fixed size
            held = 0
        elif step == "trim" and trim(state, value):
            held -= value
        else:
            break  # refused
    return results


@operation(roles.Twin.batch_history, when=takes_cache_position, replaces=todays.batch_history)
def batch_history(model: PreTrainedModel, steps: BatchHistory, cache: str) -> list[Logits]:
    raise NotImplementedError("cache-row-methods: this release needs a cache_position for each pass")
