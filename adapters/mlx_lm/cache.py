"""Feed tokens through the caches of mlx-lm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import forward, forward_rows
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        BatchHistory,
        CacheClass,
        History,
        Logits,
    )

STEPS = ["trim", "fork", "save", "load"]
BATCH_STEPS = ["merge", "select", "extract", "trim"]


@operation(roles.Twin.caches)
def caches(model: Module, _: None) -> list[CacheClass]:
    """The default is plain, rotating, chunked or recurrent, layer by layer.

    Where mlx-lm ignores `max_kv_size` or `kv_bits` it makes the default cache. generate.steps reports that.
    """
    classes: list[CacheClass] = [{"name": "default", "steps": STEPS, "batch_steps": BATCH_STEPS}]
    if not hasattr(model, "make_cache"):
        # Once this one is full it forgets tokens, as it is meant to.
        classes.append({"name": "max_kv_size", "steps": STEPS, "batch_steps": BATCH_STEPS, "max_tokens": 40})
    if any(hasattr(layer, "to_quantized") for layer in new_cache(model, "default")):
        classes.append({"name": "8-bit", "steps": STEPS, "quantized": True, "tolerance": 2e-2})
    return classes


def new_cache(model: Module, kind: str) -> Any:
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(model, max_kv_size=40 if kind == "max_kv_size" else None)
    if kind == "8-bit":
        return [c.to_quantized(group_size=32, bits=8) if hasattr(c, "to_quantized") else c for c in cache]
    return cache


@operation(roles.Twin.cached, calls="model(ids, cache=cache)")
def cached(model: Module, chunks: list[list[int]], cache: str) -> list[Logits]:
    state = new_cache(model, cache)
    return [forward(model, chunk, state) for chunk in chunks]


@operation(roles.Twin.one_pass, calls="model(ids, cache=cache)")
def one_pass(model: Module, tokens: list[int], cache: str) -> Logits:
    return forward(model, tokens, new_cache(model, cache))


@operation(roles.Twin.history, calls="model(ids, cache=cache)")
def history(model: Module, steps: History, cache: str) -> list[Logits]:
    import copy
    import tempfile

    from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache, trim_prompt_cache

    state, others, results, saves = new_cache(model, cache), [], [], 0
    with tempfile.TemporaryDirectory() as folder:
        for step, value in steps:
            if step == "extend":
                results.append(forward(model, value, state))
            elif step == "save":
                saves += 1  # Loading is lazy, so a file is never written twice.
                save_prompt_cache(f"{folder}/{saves}.safetensors", state)
            elif step == "load":
                state = load_prompt_cache(f"{folder}/{saves}.safetensors")
            elif step in ("fork", "switch"):
                others.append(state)
                state = copy.deepcopy(state) if step == "fork" else others.pop(0)
            elif trim_prompt_cache(state, value) != value:
                break  # refused
    return results


def merged(caches: list[Any]) -> list[Any]:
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
            batch = batch or merged([new_cache(model, cache) for _ in value])
            results += list(forward_rows(model, value, batch))
        elif step == "merge":
            warm = [new_cache(model, cache) for _ in value]
            for state, chunks in zip(warm, value, strict=True):
                for chunk in chunks:
                    forward(model, chunk, state)
            joining = merged(warm)
            for layer, more in zip(batch, joining, strict=False):
                layer.extend(more)
            batch = batch or joining
        elif step == "select":
            for layer in batch:
                layer.filter(value)
        elif step == "extract":
            results.append(forward(model, value[1], [layer.extract(value[0]) for layer in batch]))
        elif trim_prompt_cache(batch, value) != value:
            break  # refused
    return results
