"""Fills the store in which mlx-lm's server keeps prompt caches. Their keys are the ids themselves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import has_stop_sequences
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Lookups, StoredPrompts


def cache_of(ids: list[int], is_recurrent: bool) -> list[Any]:
    """All such caches have the same number of bytes, since a KVCache allocates 256 entries at a time."""
    import mlx.core as mx
    from mlx_lm.models.cache import ArraysCache, KVCache

    cache, keys = KVCache(), mx.array(ids).reshape(1, 1, -1, 1)
    cache.update_and_fetch(keys, keys)
    return [cache, ArraysCache(1)] if is_recurrent else [cache]


@operation(
    roles.Twin.prompt_store,
    calls="LRUPromptCache",
    options=[
        {"limit_by": "max_size"},
        {"limit_by": "max_size", "recurrent": True, "cache_type": "user"},
        {"limit_by": "max_bytes", "cache_type": "system"},
        {"limit_by": "n_sequences", "recurrent": True},
        {"limit_by": "n_bytes", "cache_type": "user"},
    ],
    when=has_stop_sequences,
    expected=lambda _: True,
)
def lru_prompt_cache(_: object, case: StoredPrompts) -> Lookups:
    from mlx_lm.models.cache import LRUPromptCache, trim_prompt_cache

    options, entry_bytes = case["options"], cache_of([1], False)[0].nbytes
    name, cache_type = options.get("limit_by", "max_size"), options.get("cache_type", "assistant")
    limit = {name: case["limit"] * (entry_bytes if name.endswith("bytes") else 1)}
    store = LRUPromptCache(**limit) if name.startswith("max") else LRUPromptCache()
    for ids in case["stored"]:
        store.insert_cache("model", ids, cache_of(ids, "recurrent" in options), cache_type=cache_type)
        if not name.startswith("max"):
            store.trim_to(**limit)
    found: list[list[list[int]]] = []
    for prompt in case["prompts"]:
        cache, rest = store.fetch_nearest_cache("model", prompt)
        found.append([cache[0].keys[0, 0, : cache[0].offset, 0].tolist() if cache else [], rest])
        if cache:  # the caller changes its cache, which must not affect the stored one
            trim_prompt_cache(cache[:1], 1)
    stats = store.stats_by_type()[cache_type]
    sizes = [len(store), stats["n_sequences"], store.nbytes / entry_bytes, stats["n_bytes"] / entry_bytes]
    return {"sizes": sizes, "found": found}
