"""Releases of mlx-lm whose calls differ from today's.

A replacement has the name of what it replaces, so that a stored case finds its call in any release.
"""

from __future__ import annotations

import importlib
import inspect
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm import cache as todays_cache
from llm_conformance.adapters.mlx_lm import generation as todays_generation
from llm_conformance.adapters.mlx_lm import tokenizer as todays_tokenizer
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


def lacks(module: str, name: str) -> bool:
    try:
        return not hasattr(importlib.import_module(f"mlx_lm.{module}"), name)
    except ModuleNotFoundError:
        return True


# Before 0.20.3, generation stops on the tokenizer's EOS alone.


def has_one_stop_token() -> bool:
    from mlx_lm.utils import load_tokenizer

    return "eos_token_ids" not in inspect.signature(load_tokenizer).parameters


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    todays = todays_tokenizer.tokenizer_of(model, context)
    return replace(todays, function=load) if context.call(has_one_stop_token) else todays


def load(folder: Path) -> TokenizerWrapper:
    from mlx_lm.utils import load_tokenizer

    return load_tokenizer(folder, {"trust_remote_code": False})


@operation(
    roles.Tokenizer.stops_on,
    reads_config=True,
    when=lambda _: has_one_stop_token(),
    replaces=todays_tokenizer.stops_on,
)
def stops_on(tokenizer: TokenizerWrapper, id: int) -> bool:
    return id == tokenizer.eos_token_id


# Before 0.19.3 no cache is quantized. Before 0.19.1 the caller makes the cache, and can only extend it.


def has_no_prompt_cache(_: object) -> bool:
    return lacks("models.cache", "make_prompt_cache")


@operation(
    roles.Twin.caches, when=lambda _: lacks("models.cache", "QuantizedKVCache"), replaces=todays_cache.caches
)
def caches(model: Module, _: None) -> list[CacheClass]:
    if has_no_prompt_cache(model):
        return [{"name": "default"}]
    return [each for each in todays_cache.caches(model, None) if not each.get("quantized")]


def cache_per_layer(model: Module) -> Any:
    from mlx_lm.models.base import KVCache

    if hasattr(model, "make_cache"):
        return model.make_cache()
    heads = model.n_kv_heads
    per_layer = [heads] * len(model.layers) if isinstance(heads, int) else heads
    return [KVCache(model.head_dim, count) for count in per_layer]


@operation(roles.Twin.cached, when=has_no_prompt_cache, replaces=todays_cache.cached)
def cached(model: Module, chunks: list[list[int]], cache: str) -> list[Logits]:
    state = cache_per_layer(model)
    return [forward(model, chunk, state) for chunk in chunks]


@operation(roles.Twin.one_pass, when=has_no_prompt_cache, replaces=todays_cache.one_pass)
def one_pass(model: Module, tokens: list[int], cache: str) -> Logits:
    return forward(model, tokens, cache_per_layer(model))


@operation(roles.Twin.history, when=has_no_prompt_cache, replaces=todays_cache.history)
def history(model: Module, steps: History, cache: str) -> list[Logits]:
    raise NotImplementedError("cache-history: this release cannot trim or save a cache")


# Before 0.22.1, `generate_step` is in `utils`.


@operation(
    roles.Twin.next_logits,
    when=lambda _: lacks("generate", "generate_step"),
    replaces=todays_generation.generate_by_default,
)
def generate_by_default(model: Module, prompt: list[int]) -> Rows:
    import mlx.core as mx
    from mlx_lm.utils import generate_step

    _, logprobs = next(generate_step(mx.array(prompt), model))
    return [logprobs.tolist()]
