"""Builds a tiny test model with the mlx-lm release under test.

mlx-lm has few config defaults, since it expects published configs. So each model type starts from the
defaults that transformers, a dependency of mlx-lm, has for the same type.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import pkgutil
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import (
    build_model,
    forward,
    load_model,
    load_random_model,
    uncached,
)
from llm_conformance.adapters.protocol import Context, Load, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

# Text models that run in another type's module, as Mistral does in Llama's, and that transformers has too.
TYPES_WITHOUT_OWN_MODULE = ("falcon_mamba", "iquestcoder", "minimax_m2", "mistral")


@provides(roles.Twin)
def twin_of(
    model: Model,
    context: Context,
    seed: int = 0,
    scale: int = 1,
    dtype: str | None = None,
    select_all: bool = False,
) -> Load:
    from llm_conformance.adapters.shared.twins import TwinFunctions, load_twin

    functions = TwinFunctions(load_model, load_random_model, fill_config_defaults, check_config_runs)
    return load_twin(functions, model, context, seed, scale, dtype, select_all)


@provides(roles.Architectures)
def model_types() -> list[str]:
    from mlx_lm import models, utils

    found = [name for name in TYPES_WITHOUT_OWN_MODULE if name in utils.MODEL_REMAPPING]
    for module in pkgutil.iter_modules(models.__path__):
        try:
            if hasattr(importlib.import_module(f"mlx_lm.models.{module.name}"), "Model"):
                found.append(module.name)
        except (ImportError, SystemExit):  # It needs another package, which is reported when it is built.
            found.append(module.name)
    return found


def fill_config_defaults(given: dict[str, Any], fallbacks: dict[str, Any]) -> Any:
    """`given` with defaults filled in. `fallbacks` has values for the settings that have no default."""
    from mlx_lm.utils import _get_classes

    fields = dataclasses.fields(_get_classes(given)[1])
    names = {field.name for field in fields}
    defaults = _transformers_defaults({"model_type": given["model_type"]})
    config = {name: defaults[name] for name in names if defaults.get(name) is not None}
    for field in fields:
        if field.name not in config and field.default is not dataclasses.MISSING:
            config[field.name] = field.default
        elif field.name not in config and field.default_factory is dataclasses.MISSING:
            config[field.name] = fallbacks.get(field.name)
    config.update(given)
    if "text_config" in given:  # The text model inside a multimodal model.
        config["text_config"] = {**_transformers_defaults(given["text_config"]), **given["text_config"]}
    return json.loads(json.dumps(config, default=str))


def _transformers_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The transformers defaults, with RoPE settings also under the keys that published configs use."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if given.get("model_type") not in CONFIG_MAPPING:
        return {}
    config = AutoConfig.for_model(**given)
    aliases = {name: getattr(config, name, None) for name in config.attribute_map}
    settings = {**aliases, **config.to_dict()}
    rope = settings.get("rope_parameters") or {}
    if "rope_theta" in rope:
        settings.update(rope, rope_scaling=None if rope["rope_type"] == "default" else rope)
    return json.loads(json.dumps(settings, default=str))


def check_config_runs(folder: str, max_parameters: int) -> None:
    from mlx.utils import tree_flatten

    # If a size was not scaled down, there may be billions of parameters. Lazy arrays allocate nothing.
    if sum(weight.size for _, weight in tree_flatten(build_model(folder).parameters())) > max_parameters:
        raise NotImplementedError("tiny-twin: llm-conformance cannot scale this architecture down")
    model = load_random_model(folder)
    try:
        uncached(model, [10, 11, 12])
    except TypeError:  # some models run only with a cache; a single pass on one is then the reference
        if not hasattr(model, "make_cache"):
            raise
        forward(model, [10, 11, 12], model.make_cache())
