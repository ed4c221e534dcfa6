"""Feeds tokens through mlx-lm's caches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import forward, forward_batch
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        BatchHistory,
        CacheClass,
        History,
        Logits,
    )

SUPPORTED_STEPS = ["trim", "fork", "save", "load"]
BATCH_CACHE_OPERATIONS = ["merge", "select", "extract", "trim"]
MAX_KV_SIZE = 40


@operation(roles.Twin.caches)
def caches(model: Module, _: None) -> list[CacheClass]:
    """The default cache is a KV, rotating, chunked or recurrent cache, depending on the layer.

    If mlx-lm ignores `max_kv_size` or `kv_bits`, it makes the default cache. generate.steps reports that.
    """
    classes: list[CacheClass] = [
        {"name": "default", "steps": SUPPORTED_STEPS, "batch_steps": BATCH_CACHE_OPERATIONS}
    ]
    if not hasattr(model, "make_cache"):
        # This cache drops tokens by design once it is full, so inputs must fit.
        classes.append(
            {
                "name": "max_kv_size",
                "steps": SUPPORTED_STEPS,
                "batch_steps": BATCH_CACHE_OPERATIONS,
                "max_tokens": MAX_KV_SIZE,
            }
        )
    if any(hasattr(layer, "to_quantized") for layer in make_cache_of_kind(model, "default")):
        classes.append({"name": "8-bit", "steps": SUPPORTED_STEPS, "quantized": True, "tolerance": 2e-2})
    return classes


def make_cache_of_kind(model: Module, kind: str) -> Any:
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(model, max_kv_size=MAX_KV_SIZE if kind == "max_kv_size" else None)
    if kind == "8-bit":
        return [
            layer.to_quantized(group_size=32, bits=8) if hasattr(layer, "to_quantized") else layer
            for layer in cache
        ]
    return cache


@operation(roles.Twin.cached, calls="model(ids, cache=cache)")
def cached(model: Module, chunks: list[list[int]], cache: str) -> list[Logits]:
    kv_cache = make_cache_of_kind(model, cache)
    return [forward(model, chunk, kv_cache) for chunk in chunks]


@operation(roles.Twin.one_pass, calls="model(ids, cache=cache)")
def one_pass(model: Module, tokens: list[int], cache: str) -> Logits:
    return forward(model, tokens, make_cache_of_kind(model, cache))


@operation(roles.Twin.history, calls="model(ids, cache=cache)")
def history(model: Module, steps: History, cache: str) -> list[Logits]:
    import copy
    import tempfile

    from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache, trim_prompt_cache

    kv_cache, forks, results, save_count = make_cache_of_kind(model, cache), [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        for step, value in steps:
            if step == "extend":
                results.append(forward(model, value, kv_cache))
            elif step == "save":
                save_count += 1  # Loading is lazy, so never overwrite a saved file.
                save_prompt_cache(f"{folder}/{save_count}.safetensors", kv_cache)
            elif step == "load":
                kv_cache = load_prompt_cache(f"{folder}/{save_count}.safetensors")
            elif step in ("fork", "switch"):
                forks.append(kv_cache)
                kv_cache = copy.deepcopy(kv_cache) if step == "fork" else forks.pop(0)
            elif trim_prompt_cache(kv_cache, value) != value:
                break  # the cache cannot be trimmed
    return results


def merge_caches(caches: list[Any]) -> list[Any]:
    if not all(hasattr(layer, "merge") for layer in caches[0]):
        raise NotImplementedError("cache-merge")
    return [layers[0].merge(list(layers)) for layers in zip(*caches, strict=True)]


@operation(roles.Twin.batch_history, calls="model(ids, cache=cache)")
def batch_history(model: Module, steps: BatchHistory, cache: str) -> list[Logits]:
    from mlx_lm.models.cache import trim_prompt_cache

    batch: list[Any] = []
    results: list[Logits] = []
    for step, value in steps:
        if step == "extend":
            batch = batch or merge_caches([make_cache_of_kind(model, cache) for _ in value])
            results += list(forward_batch(model, value, batch))
        elif step == "merge":
            row_caches = [make_cache_of_kind(model, cache) for _ in value]
            for kv_cache, chunks in zip(row_caches, value, strict=True):
                for chunk in chunks:
                    forward(model, chunk, kv_cache)
            new_rows = merge_caches(row_caches)
            for layer, new_layer in zip(batch, new_rows, strict=False):
                layer.extend(new_layer)
            batch = batch or new_rows
        elif step == "select":
            for layer in batch:
                layer.filter(value)
        elif step == "extract":
            results.append(forward(model, value[1], [layer.extract(value[0]) for layer in batch]))
        elif trim_prompt_cache(batch, value) != value:
            break  # the cache cannot be trimmed
    return results
