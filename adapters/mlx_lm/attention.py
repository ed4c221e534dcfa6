"""Runs one attention layer on one-hot ids, with the masks and caches of mlx-lm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import has_stop_sequences
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from llm_conformance.adapters.values import AttentionSteps

# A cache grows by `step` entries at a time. At its default of 256, short inputs would never make it grow.
OPTION_SETS: list[dict[str, Any]] = [
    {"cache": "none"},
    {"cache": "none", "window": 4},
    {"cache": "none", "additive": True},
    {"cache": "none", "window": 4, "right_padding": 1},
    {"cache": "none", "sinks": True},
    {"cache": "none", "batched": True, "bits": 8},
    {"cache": "none", "batched": True, "bits": 8, "kv_heads": 4},
    {"step": 3},
    {"window": 4, "copied": True},
    {"additive": True},
    {"bits": 4, "step": 3, "kv_heads": 4},
    {"bits": 8, "window": 4, "copied": True},
    {"bits": 8, "additive": True},
    {"max_size": 5, "step": 2},
    {"max_size": 5, "window": 3, "copied": True},
    {"max_size": 9, "window": 4, "step": 2},
    {"max_size": 5, "additive": True},
    {"max_size": 6, "keep": 2, "step": 3},
    {"batched": True, "step": 3},
    {"batched": True, "window": 4, "prepared": True, "copied": True},
    {"batched": True, "max_size": 5, "step": 2},
    {"batched": True, "max_size": 5, "window": 3, "prepared": True, "copied": True},
]


def make_cache(options: dict[str, Any], padding: list[int]) -> Any:
    from mlx_lm.models import cache as caches

    if "bits" in options:
        cache = caches.QuantizedKVCache(32, options["bits"])
    elif options.get("cache") == "none":
        return None
    elif "batched" in options:
        given, size = [0] * len(padding) if "prepared" in options else padding, options.get("max_size")
        cache = caches.BatchRotatingKVCache(size, given) if size else caches.BatchKVCache(given)
        if "prepared" in options:
            cache.prepare(left_padding=padding)
    elif "max_size" in options:
        cache = caches.RotatingKVCache(options["max_size"], options.get("keep", 0))
    else:
        cache = caches.KVCache()
    if "step" in options:
        cache.step = options["step"]
    return cache


def make_mask(states: Any, cache: Any, options: dict[str, Any], left_padding: list[int]) -> Any:
    import mlx.core as mx
    from mlx_lm.models.base import create_attention_mask, create_causal_mask

    if "batched" in options and options.get("cache") == "none":
        return create_causal_mask(states.shape[1], left_padding=mx.array(left_padding))
    if "right_padding" in options:
        padding = mx.array([options["right_padding"]] * len(states))
        return create_causal_mask(states.shape[1], window_size=options.get("window"), right_padding=padding)
    mask = create_attention_mask(states, cache, options.get("window"), return_array="additive" in options)
    return mx.where(mask, 0.0, -1e9) if "additive" in options and mask is not None else mask


@operation(
    roles.Twin.attention,
    calls="scaled_dot_product_attention",
    options=OPTION_SETS,
    when=has_stop_sequences,
    expected=lambda _: True,
)
def attended_ids(_: object, case: AttentionSteps) -> list[list[list[int]]]:
    import mlx.core as mx
    import numpy as np
    from mlx_lm.models.base import scaled_dot_product_attention

    options, padding, results = case["options"], [row.count(0) for row in case["steps"][0][1]], []
    cache = make_cache(options, padding)
    sinks = mx.full(4, 100.0) if "sinks" in options else None
    for step, value in case["steps"]:
        if step == "reorder":
            cache.filter(value)
            continue
        one_hot = mx.array(np.eye(128, dtype=np.float32)[value])
        mask = make_mask(one_hot, cache, options, padding)
        keys, values = (mx.stack([one_hot] * options.get("kv_heads", 2), axis=1) for _ in range(2))
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        queries = mx.zeros((len(value), 4, len(value[0]), 128))
        weights = scaled_dot_product_attention(queries, keys, values, cache, 1.0, mask, sinks)
        mx.eval(weights)  # An error raised while numpy reads a lazy array would abort the process.
        results += [[(row > 0.01).nonzero()[0].tolist() for row in rows] for rows in np.array(weights)[:, -1]]
        if "copied" in options:  # as saving and loading does
            cache = type(cache).from_state(cache.state)
    return results
