"""What mlx-lm reads from a config.json."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.configs import config_folder
from llm_conformance.fixtures.formats.config import flattened_config

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.ModelConfig)
def config_of(model: Model, context: Context) -> Load:
    folder = config_folder(model)
    if not context.call(has_architecture, model_type=model.model_type):
        raise Lacks("architecture", f"mlx_lm.models has no module for {model.model_type}")
    return Load(load_model_args, {"folder": folder}, theirs=True)


def has_architecture(model_type: str) -> bool:
    import importlib.util

    from mlx_lm.utils import MODEL_REMAPPING

    return (
        importlib.util.find_spec(f"mlx_lm.models.{MODEL_REMAPPING.get(model_type, model_type)}") is not None
    )


def load_model_args(folder: Path) -> dict[str, Any]:
    """The ModelArgs of the language model. Its arrays are lazy, so building it allocates nothing."""
    from mlx_lm.utils import _get_classes, load_config

    config = load_config(folder)
    model_class, arguments_class = _get_classes(config)
    model = model_class(arguments := arguments_class.from_dict(config))
    return vars(getattr(getattr(model, "language_model", model), "args", arguments))


@operation(roles.ModelConfig.read, calls="ModelArgs.from_dict")
def read_argument(arguments: dict[str, Any], name: str) -> Any:
    has_rope_scaling = "rope_scaling" in arguments or "rope_parameters" in arguments
    # mlx-lm takes its stop ids from generation_config.json, and special.stop checks those.
    if name == "eos_token_id" or (name.startswith("rope_scaling.") and not has_rope_scaling):
        return None
    return flattened_config(arguments | {"text_config": None}).get(name)
