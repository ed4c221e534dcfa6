"""Old releases of mlx-lm, whose API differs from the current one.

Each replacement keeps the name of the operation that it replaces, so stored cases replay on any release.
"""

from __future__ import annotations

import importlib
import inspect
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm import cache as current_cache
from llm_conformance.adapters.mlx_lm import generation as current_generation
from llm_conformance.adapters.mlx_lm import tokenizer as current_tokenizer
from llm_conformance.adapters.mlx_lm.model import forward
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from mlx.nn import Module
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    from llm_conformance.adapters.values import (
        CacheClass,
        History,
        Logits,
        Rows,
    )
    from llm_conformance.fixtures.model import Model


def mlx_lm_lacks(module: str, name: str) -> bool:
    try:
        return not hasattr(importlib.import_module(f"mlx_lm.{module}"), name)
    except ModuleNotFoundError:
        return True


# Before 0.20.3, generation stops only on the tokenizer's EOS.


def has_one_stop_token() -> bool:
    from mlx_lm.utils import load_tokenizer

    return "eos_token_ids" not in inspect.signature(load_tokenizer).parameters


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    load = current_tokenizer.tokenizer_of(model, context)
    return replace(load, function=load_tokenizer_wrapper) if context.call(has_one_stop_token) else load


def load_tokenizer_wrapper(folder: Path) -> TokenizerWrapper:
    from mlx_lm.utils import load_tokenizer

    return load_tokenizer(folder, {"trust_remote_code": False})


@operation(
    roles.Tokenizer.stops_on,
    reads_config=True,
    when=lambda _: has_one_stop_token(),
    replaces=current_tokenizer.stops_on,
)
def stops_on(tokenizer: TokenizerWrapper, id: int) -> bool:
    return id == tokenizer.eos_token_id


# Before 0.19.3 there is no quantized cache. Before 0.19.1 the caller makes the cache, and can only extend it.


def has_no_prompt_cache(_: object) -> bool:
    return mlx_lm_lacks("models.cache", "make_prompt_cache")


@operation(
    roles.Twin.caches,
    when=lambda _: mlx_lm_lacks("models.cache", "QuantizedKVCache"),
    replaces=current_cache.caches,
)
def caches(model: Module, _: None) -> list[CacheClass]:
    if has_no_prompt_cache(model):
        return [{"name": "default"}]
    return [
        cache_class for cache_class in current_cache.caches(model, None) if not cache_class.get("quantized")
    ]


def make_layer_caches(model: Module) -> Any:
    from mlx_lm.models.base import KVCache

    if hasattr(model, "make_cache"):
        return model.make_cache()
    heads = model.n_kv_heads
    per_layer = [heads] * len(model.layers) if isinstance(heads, int) else heads
    return [KVCache(model.head_dim, count) for count in per_layer]


@operation(roles.Twin.cached, when=has_no_prompt_cache, replaces=current_cache.cached)
def cached(model: Module, chunks: list[list[int]], cache: str) -> list[Logits]:
    kv_cache = make_layer_caches(model)
    return [forward(model, chunk, kv_cache) for chunk in chunks]


@operation(roles.Twin.one_pass, when=has_no_prompt_cache, replaces=current_cache.one_pass)
def one_pass(model: Module, tokens: list[int], cache: str) -> Logits:
    return forward(model, tokens, make_layer_caches(model))


@operation(roles.Twin.history, when=has_no_prompt_cache, replaces=current_cache.history)
def history(model: Module, steps: History, cache: str) -> list[Logits]:
    raise NotImplementedError("cache-history: this release cannot trim or save a cache")


# Before 0.22.1, `generate_step` is in `utils`.


@operation(
    roles.Twin.next_logits,
    when=lambda _: mlx_lm_lacks("generate", "generate_step"),
    replaces=current_generation.generate_by_default,
)
def generate_by_default(model: Module, prompt: list[int]) -> Rows:
    import mlx.core as mx
    from mlx_lm.utils import generate_step

    _, logprobs = next(generate_step(mx.array(prompt), model))
    return [logprobs.tolist()]
