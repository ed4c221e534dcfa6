"""Builds a tiny model in transformers, and saves it for another runtime to load.

This runs in that runtime's worker, so that one repro script shows both sides.
"""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.adapters.protocol import Context, operation
from llm_conformance.adapters.transformers import tiny_model
from llm_conformance.adapters.transformers.model import load_random_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import Logits, PortCase
    from llm_conformance.fixtures.model import Model


def port_arguments(model: Model, context: Context, select_all: bool = False) -> dict[str, Any]:
    """The twin's `config`, and the `form` of the architecture's published checkpoints."""
    from llm_conformance.adapters.shared.twins import MAX_PARAMETERS, twin_source_config, write_config
    from llm_conformance.fixtures.assets import BuiltFolder
    from llm_conformance.fixtures.twins.architectures import shrink_to_first_layers
    from llm_conformance.fixtures.twins.published import published_form

    if (context.device, context.dtype) != ("cpu", "float32"):
        raise Unsupported("ports are compared with transformers only on the CPU, in float32")
    if model.model_type not in context.call(tiny_model.model_types):
        raise Unsupported(f"transformers has no causal language model of type {model.model_type}")
    form = published_form(str(model.model_type))
    given = twin_source_config(model) | form.pop("settings")
    full_config, errors = context.call(tiny_model.fill_config_defaults, given=given, fallbacks={}), []
    for scale in (1, 2):  # the first size may be too narrow for the architecture
        config = shrink_to_first_layers(full_config, scale, select_all) | form["sizes"]
        try:
            folder = BuiltFolder(write_config, {"config": config})
            context.call(tiny_model.check_config_runs, folder=folder, max_parameters=2 * MAX_PARAMETERS)
        except CannotJudge as error:
            errors.append(error)
        else:
            return {"config": config, "form": {key: form[key] for key in ("keys", "copies", "tensors")}}
    raise CannotJudge(f"A tiny {model.model_type} test model does not run in transformers: {errors[0]}")


def describe_port(**arguments: Any) -> dict[str, Any]:
    """Nothing is loaded in advance, since each case has its own checkpoint."""
    return arguments


def original_model(port: dict[str, Any], change: dict[str, Any]) -> PreTrainedModel:
    if port.get("built", [None])[0] != change:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(port["config"] | change))
            port["built"] = change, load_random_model(folder, seed=port.get("seed", 0))
    return port["built"][1]


def save_checkpoint(port: dict[str, Any], case: PortCase, folder: str) -> None:
    from safetensors.torch import load_file, save_file

    model = original_model(port, case["change"])
    model.save_pretrained(folder)
    if case["declared"] is None:
        return
    config = published_config(original_model(port, case["declared"]).config, port["form"], case["declared"])
    Path(folder, "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    for pattern, replacement in port["form"]["tensors"].items():
        tensors = load_file(file := Path(folder, "model.safetensors"))
        save_file(
            {re.sub(pattern, replacement, name): value.clone() for name, value in tensors.items()}, file
        )


def published_config(config: Any, form: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """The config, with each setting also under the keys that it had before transformers 5."""
    settings = {name: getattr(config, name, None) for name in config.attribute_map} | config.to_dict()
    if "rope_theta" in (rope := settings.get("rope_parameters") or {}):
        settings["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        settings |= {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if settings.get("num_attention_heads") and not settings.get("head_dim"):
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    settings |= {name: value for name, value in form["keys"].items() if name not in change}
    settings |= {name: settings[source] for name, source in form["copies"].items()}
    return json.loads(json.dumps(settings, default=str))


@operation(roles.Port.original_logits, calls="the model in transformers")
def original_logits(port: dict[str, Any], case: PortCase) -> Logits:
    import torch

    model = original_model(port, case["change"])
    return model(torch.tensor([case["tokens"]]), use_cache=False).logits[0].numpy()


@operation(roles.Port.original_layers)
def original_layers(port: dict[str, Any], case: PortCase) -> list[Logits]:
    """Without the last layer, whose output transformers gives only after the final norm."""
    import torch

    model = original_model(port, case["change"])
    output = model(torch.tensor([case["tokens"]]), use_cache=False, output_hidden_states=True)
    return [state[0].numpy() for state in output.hidden_states[1:-1]]
