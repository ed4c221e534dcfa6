"""Runs the user's own MLX model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.mlx_lm.model import forward, load_model
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import Continuation, TopIds
    from llm_conformance.fixtures.model import Model


@provides(roles.Checkpoint)
def checkpoint_of(model: Model, context: Context) -> Load:
    from llm_conformance.adapters.shared.checkpoints import is_mlx_model, weights_folder

    if model.is_gguf_only or not is_mlx_model(model):
        raise Unsupported("the model is not in MLX's format, so it is run in its own runtime instead")
    arguments = {"folder": weights_folder(model), "device": context.device, "dtype": context.dtype}
    return Load(load_checkpoint, arguments, theirs=True)


def load_checkpoint(folder: str, device: str, dtype: str) -> Module:
    """On a CPU, mlx multiplies dozens of times faster by floats than by the same values quantized."""
    from mlx_lm.utils import dequantize_model

    model = load_model(folder, device, dtype)
    return dequantize_model(model) if device == "cpu" else model


@operation(roles.Checkpoint.scores, calls="model(ids)")
def scores(model: Module, case: Continuation, top: int) -> TopIds:
    import numpy as np

    logits = forward(model, case["prompt"] + case["answer"][:-1], None)[-len(case["answer"]) :]
    rows = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return [[[int(id), float(row[id])] for id in np.argsort(-row)[:top]] for row in rows]
