"""Loads a tiny checkpoint that transformers saved."""

from __future__ import annotations

import tempfile
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import forward, load_model
from llm_conformance.adapters.ports import describe_port, port_arguments, save_checkpoint
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import Logits, PortCase
    from llm_conformance.fixtures.model import Model


@provides(roles.Port)
def port_of(model: Model, context: Context) -> Load:
    from llm_conformance.adapters.shared.twins import TWIN_NOTE

    arguments = port_arguments(model, context)
    return Load(describe_port, arguments, (TWIN_NOTE,), memoize=True, requirements=("torch",))


def load_saved_model(port: dict[str, Any], case: PortCase) -> Module:
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(port, case, folder)
        return load_model(folder)


@operation(roles.Port.logits, calls="mlx_lm.load", reads_config=True)
def ported_logits(port: dict[str, Any], case: PortCase) -> Logits:
    return forward(load_saved_model(port, case), case["tokens"], None)


@operation(roles.Port.layers)
def ported_layers(port: dict[str, Any], case: PortCase) -> list[Logits]:
    """mlx has no hooks, so each layer gets a subclass that records its output."""
    import numpy as np

    model, outputs = load_saved_model(port, case), []

    def record(layer: Module, *arguments: Any, **options: Any) -> Any:
        output = type(layer).__bases__[0].__call__(layer, *arguments, **options)
        outputs.append(output[0] if isinstance(output, tuple) else output)
        return output

    for layer in model.layers:
        layer.__class__ = type("Recorded", (type(layer),), {"__call__": record})
    forward(model, case["tokens"], None)
    return [np.array(output[0]) for output in outputs]
