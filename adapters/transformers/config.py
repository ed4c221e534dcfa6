"""What transformers reads from a config.json."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.configs import config_folder
from llm_conformance.fixtures.formats.config import flattened_config

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from llm_conformance.fixtures.model import Model


@provides(roles.ModelConfig)
def config_of(model: Model, context: Context) -> Load:
    folder = config_folder(model)
    if not context.call(has_architecture, model_type=model.model_type):
        raise Lacks("architecture", f"there is no config class for {model.model_type}")
    return Load(load_config, {"folder": folder}, theirs=True)


def has_architecture(model_type: str) -> bool:
    from transformers import CONFIG_MAPPING

    return model_type in CONFIG_MAPPING


def load_config(folder: Path) -> PretrainedConfig:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


@operation(roles.ModelConfig.read)
def read_setting(config: PretrainedConfig, name: str) -> Any:
    import transformers

    settings = config.to_dict()
    if int(transformers.__version__.partition(".")[0]) < 5:  # 4.x keeps this key, but never uses it
        settings.get("text_config", settings).pop("rope_parameters", None)
    return flattened_config(settings).get(name)
