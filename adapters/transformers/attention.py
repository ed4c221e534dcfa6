"""Runs one attention layer on one-hot ids, with the masks and caches of transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.cache import supports_past_recording

if TYPE_CHECKING:
    from llm_conformance.adapters.values import AttentionSteps

SPANS: list[dict[str, Any]] = [{}, {"window": 4}, {"chunk": 4}]
FOR_EACH_SPAN: list[dict[str, Any]] = [
    {"cache": "none"},
    {"cache": "none", "overlay": "or"},
    {"cache": "none", "overlay": "and"},
    {"cache": "none", "overlay": "blocks"},
    {"cache": "none", "overlay": "or", "batched": True, "attn_implementation": "eager"},
    {"cache": "dynamic", "batched": True},
    {"cache": "without_config", "attn_implementation": "eager"},
    {"cache": "static", "reset": True},
    {"cache": "static", "batched": True, "after_full_layer": True},
]
OTHERS: list[dict[str, Any]] = [
    {"cache": "dynamic", "copied": True},
    {"cache": "dynamic", "window": 4, "attn_implementation": "eager"},
    {"cache": "dynamic", "window": 4, "after_full_layer": True, "reset": True},
    {"cache": "dynamic", "chunk": 4, "after_full_layer": True},
    {"cache": "dynamic", "window": 4, "hybrid": True, "batched": True, "reset": True},
    {"cache": "static", "hybrid": True, "batched": True, "reset": True},
    {"cache": "static", "window": 4, "hybrid": True, "batched": True, "reset": True},
]


def layer_type_of(options: dict[str, Any]) -> str:
    if "window" in options:
        return "sliding_attention"
    return "chunked_attention" if "chunk" in options else "full_attention"


def make_config(options: dict[str, Any]) -> Any:
    from transformers import PreTrainedConfig

    config = PreTrainedConfig()
    config._attn_implementation = options.get("attn_implementation", "sdpa")
    config.sliding_window, config.attention_chunk_size = options.get("window"), options.get("chunk")
    config.num_hidden_layers = 2 if "after_full_layer" in options else 1
    if "after_full_layer" in options:
        config.layer_types = ["full_attention", layer_type_of(options)]
    if "hybrid" in options:
        config.layer_types = ["hybrid_sliding" if "window" in options else "hybrid"]
    return config


def make_cache(config: Any, kind: str, max_length: int) -> Any:
    from transformers import DynamicCache, StaticCache

    if kind == "static":
        return StaticCache(config, max_cache_len=max_length)
    return None if kind == "none" else DynamicCache(config=config if kind == "dynamic" else None)


def overlay_arguments(overlay: str | None, ids: Any) -> dict[str, Any]:
    import torch

    def distance(query: Any, key: Any) -> Any:
        return torch.stack([query, -key]).sum()  # a custom function need not broadcast

    if overlay == "or":
        return {"or_mask_function": lambda batch, head, query, key: distance(query, key) == -1}
    if overlay == "and":
        return {"and_mask_function": lambda batch, head, query, key: distance(query, key) != 1}
    return {"block_sequence_ids": torch.arange(ids.shape[1]).expand_as(ids) // 2} if overlay else {}


@operation(
    roles.Twin.attention,
    calls="create_masks_for_generate",
    options=[span | options for options in FOR_EACH_SPAN for span in SPANS] + OTHERS,
    when=supports_past_recording,
    expected=lambda _: True,
)
def attended_ids(_: object, case: AttentionSteps) -> list[list[list[int]]]:
    import torch
    from transformers import DynamicCache
    from transformers.masking_utils import create_masks_for_generate

    options, passes = case["options"], [value for step, value in case["steps"] if step == "extend"]
    config = make_config(options)
    cache = make_cache(config, options.get("cache", "dynamic"), 2 + sum(len(rows[0]) for rows in passes))
    layers, is_real, results = range(config.num_hidden_layers), torch.ones(len(passes[0]), 0, dtype=bool), []
    if "reset" in options:
        for layer in layers:
            cache.update(*torch.ones(2, len(is_real), 1, 3, 128), layer)
        cache.reset()
    for step, value in case["steps"]:
        if step == "reorder":
            cache.reorder_cache(torch.tensor(value))
            is_real = is_real[value]
            continue
        ids = torch.tensor(value)
        is_real = torch.cat([is_real, ids != 0], dim=1)
        keys = values = states = torch.nn.functional.one_hot(ids, 128).float()[:, None]
        overlay = overlay_arguments(options.get("overlay"), ids)
        mask = create_masks_for_generate(
            config, states[:, 0], None if is_real.all() else is_real, cache, **overlay
        )
        for layer in layers if cache is not None else []:
            keys, values = cache.update(states, states, layer)
        mask = mask[layer_type_of(options)] if isinstance(mask, dict) else mask
        weights = torch.nn.functional.scaled_dot_product_attention(
            0 * states, keys, keys * values, mask, is_causal=mask is None and ids.shape[1] > 1
        )
        results += [[row.nonzero()[0].tolist() for row in rows] for rows in weights[:, 0].numpy()]
        if "copied" in options:  # as DataParallel does
            cache = DynamicCache(cache)
    return results
