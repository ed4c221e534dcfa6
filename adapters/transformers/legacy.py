"""Old releases of transformers, in which the caller creates the cache and passes `cache_position`.

Each replacement keeps the name of the operation that it replaces, so stored cases replay on any release.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers import cache as current
from llm_conformance.adapters.transformers.cache import try_crop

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


@operation(roles.Twin.caches, when=takes_cache_position, replaces=current.caches)
def caches(model: PreTrainedModel, _: None) -> list[CacheClass]:
    """Quantized caches need extra packages in these releases, and every pass already gets its positions."""
    offered = [
        cache_class
        for cache_class in current.caches(model, None)
        if cache_class["name"] in ("default", "static")
    ]
    # StaticCache is not meant for a model whose default is a HybridCache.
    return offered[:1] if uses_hybrid_cache(model) else offered


def uses_hybrid_cache(model: PreTrainedModel) -> bool:
    return getattr(model.config, "cache_implementation", None) in ("hybrid", "hybrid_chunked")


def make_cache_as_generate_does(model: PreTrainedModel, kind: str, max_length: int) -> Any:
    """Without a given cache, an old model returns tuples, a cache that is already full, or nothing."""
    import sys

    import transformers

    arguments = {
        "max_batch_size": 1,
        "max_cache_len": max_length,
        "device": model.device,
        "dtype": model.dtype,
    }
    module = vars(sys.modules[type(model).__module__])
    if kind == "static":
        return transformers.StaticCache(config=model.config, **arguments)
    hybrid_class = module.get("HybridChunkedCache", module.get("HybridCache"))
    if hybrid_class and uses_hybrid_cache(model):
        # Otherwise its sliding windows would be shortened to `max_length`.
        arguments["max_cache_len"] = max(max_length, getattr(model.config, "sliding_window", None) or 0)
        return hybrid_class(config=model.config, **arguments)
    for name, model_cache_class in module.items():
        if name.endswith("DynamicCache") and "Hybrid" in name:  # for attention and recurrent layers together
            return model_cache_class(model.config, 1, model.dtype, device=model.device)
    if getattr(model, "_supports_cache_class", False):
        return transformers.DynamicCache()
    return None


def forward_at_position(model: PreTrainedModel, tokens: list[int], cache: Cache, start: int) -> Any:
    import inspect

    import torch

    parameters = inspect.signature(model.forward).parameters
    cache_argument = next(
        (name for name in ("cache_params", "state") if name in parameters), "past_key_values"
    )
    inputs = {cache_argument: cache}
    if "cache_position" in parameters and cache is not None:
        inputs["cache_position"] = torch.arange(start, start + len(tokens), device=model.device)
    output = model(torch.tensor([tokens], device=model.device), use_cache=True, **inputs)
    if output.get(cache_argument) is None:
        raise NotImplementedError("cache-output")
    return output.logits[0].float().cpu().numpy(), output[cache_argument]


@operation(roles.Twin.cached, when=takes_cache_position, replaces=current.cached)
def cached(model: PreTrainedModel, chunks: list[list[int]], cache: str) -> list[Logits]:
    kv_cache = make_cache_as_generate_does(model, cache, max_length=sum(map(len, chunks)) + 3)
    length, results = 0, []
    for chunk in chunks:
        logits, kv_cache = forward_at_position(model, chunk, kv_cache, length)
        results.append(logits)
        length += len(chunk)
    return results


@operation(roles.Twin.one_pass, when=takes_cache_position, replaces=current.one_pass)
def one_pass(model: PreTrainedModel, tokens: list[int], cache: str) -> Logits:
    return cached(model, [tokens], cache)[0]


@operation(roles.Twin.history, when=takes_cache_position, replaces=current.history)
def history(model: PreTrainedModel, steps: History, cache: str) -> list[Logits]:
    import copy

    max_length = sum(len(value) for step, value in steps if step == "extend")
    kv_cache = make_cache_as_generate_does(model, cache, max_length)
    length, forks, results = 0, [], []
    for step, value in steps:
        if step == "extend":
            logits, kv_cache = forward_at_position(model, value, kv_cache, length)
            results.append(logits)
            length += len(value)
        elif step in ("fork", "switch"):
            forks.append((kv_cache, length))
            kv_cache, length = (copy.deepcopy(kv_cache), length) if step == "fork" else forks.pop(0)
        elif step == "reset" and getattr(kv_cache, "is_compileable", cache == "static"):
            kv_cache.reset()  # this only zeroes the tensors, so it empties only a fixed-size cache
            length = 0
        elif step == "trim" and try_crop(kv_cache, value):
            length -= value
        else:
            break  # the cache does not support this step
    return results


@operation(roles.Twin.batch_history, when=takes_cache_position, replaces=current.batch_history)
def batch_history(model: PreTrainedModel, steps: BatchHistory, cache: str) -> list[Logits]:
    raise NotImplementedError("cache-row-methods: this release needs a cache_position for each forward pass")
