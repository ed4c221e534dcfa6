"""Selects the user's own weights. Runs in the harness, never in a worker."""

import json
import re

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.fixtures.assets import Asset
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.weights import read_weights

HUB_KERNEL_PATTERN = re.compile(r'_implementation\w*": ("[^"]*|\{[^}]*)/')  # remote code from the Hub


def is_mlx_model(model: Model) -> bool:
    """Whether mlx-lm wrote it in a form that transformers cannot load."""
    return "quantization" in model.config or any(
        ".switch_mlp." in name for name in read_weights(model).tensors
    )


def weights_folder(model: Model) -> Asset:
    if model.folder is None or not any(model.folder.path.glob("*.safetensors")):
        raise Unsupported(f"--real-weights needs *.safetensors files, and {model.name} has none")
    if "model_file" in model.config or HUB_KERNEL_PATTERN.search(json.dumps(model.config)):
        raise Unsupported("the model's config.json refers to custom code, which is never run")
    return model.folder
