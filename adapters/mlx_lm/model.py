"""Loads a model in mlx-lm, and runs it without a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        Logits,
    )


def load_model(folder: str, device: str = "cpu", dtype: str = "float32") -> Module:
    from pathlib import Path

    import mlx.core as mx
    from mlx_lm import utils

    mx.set_default_device(mx.cpu if device == "cpu" else mx.gpu)
    loaded = utils.load_model(Path(folder))
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # Old releases omit the config.
    model.set_dtype(getattr(mx, dtype))
    return model.apply(in_column_order) if device == "cpu" else model


def in_column_order(weight: Any) -> Any:
    """The same values. The BLAS in mlx's Linux wheels multiplies by them up to three times faster."""
    import mlx.core as mx

    is_twin_matrix = weight.ndim == 2 and weight.dtype == mx.float32 and weight.size < 100_000
    return mx.contiguous(weight.T).T if is_twin_matrix and hasattr(mx, "contiguous") else weight


def build_model(folder: str) -> Module:
    import json
    from pathlib import Path

    from mlx_lm.utils import _get_classes

    config = json.loads(Path(folder, "config.json").read_text())
    model_class, arguments_class = _get_classes(config)
    return model_class(arguments_class.from_dict(config))


def load_random_model(folder: str, seed: int = 0, device: str = "cpu", dtype: str = "float32") -> Module:
    import mlx.core as mx

    def randomize(weight: Any) -> Any:
        if not mx.issubdtype(weight.dtype, mx.floating):
            return weight
        noise = mx.random.normal(weight.shape)
        if weight.ndim > 1:  # Smaller weights would hide cache bugs.
            return noise * weight.shape[-1] ** -0.5
        return weight + 0.1 * noise  # Gates that are initialized to zero would disable their branch.

    mx.set_default_device(mx.cpu if device == "cpu" else mx.gpu)
    mx.random.seed(seed)
    model = build_model(folder).apply(randomize)
    model.set_dtype(getattr(mx, dtype))
    model.eval()
    return model


def has_stop_sequences(_: object) -> bool:
    """False for the releases whose generation and cache APIs differ from those of the tested one."""
    import importlib

    return hasattr(importlib.import_module("mlx_lm.generate"), "StopSequences")


def forward_batch(model: Module, rows: list[list[int]], cache: Any) -> Logits:
    import mlx.core as mx
    import numpy as np

    logits = model(mx.array(rows), cache=cache).astype(mx.float32)
    mx.eval(logits)  # An error raised while numpy reads a lazy array would abort the process.
    return np.array(logits)


def forward(model: Module, tokens: list[int], cache: Any) -> Logits:
    return forward_batch(model, [tokens], cache)[0]


def one_character_tokenizer(model: Module, stops: list[int] | None = None) -> Any:
    """A tokenizer in which each of the model's ids is the single character chr(0x10000 + id)."""
    import mlx.core as mx
    import tokenizers
    import transformers
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    vocab = {chr(0x10000 + id): id for id in range(model(mx.array([[0]])).shape[-1])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    return TokenizerWrapper(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend), eos_token_ids=stops
    )


@operation(roles.Twin.uncached, calls="model(ids)")
def uncached(model: Module, tokens: list[int]) -> Logits:
    return forward(model, tokens, None)
