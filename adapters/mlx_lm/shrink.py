"""What the shrinker needs to know from the release under test.

mlx-lm has few defaults of its own, since it reads published configs. So a model type starts
from what transformers, which mlx-lm depends on, has for the same name.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import pkgutil
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import build, forward, load_model, load_seeded, uncached
from llm_conformance.adapters.protocol import Context, Load, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Twin)
def twin(
    model: Model,
    context: Context,
    seed: int = 0,
    scale: int = 1,
    dtype: str | None = None,
    select_all: bool = False,
) -> Load:
    from llm_conformance.adapters.shared.twins import Loaders, load_twin

    loaders = Loaders(load_model, load_seeded, complete, try_out)
    return load_twin(loaders, model, context, seed, scale, dtype, select_all)


@provides(roles.Architectures)
def model_types() -> list[str]:
    from mlx_lm import models

    found = []
    for module in pkgutil.iter_modules(models.__path__):
        try:
            if hasattr(importlib.import_module(f"mlx_lm.models.{module.name}"), "Model"):
                found.append(module.name)
        except (ImportError, SystemExit):  # Needs another package; it is reported when built.
            found.append(module.name)
    return found


def complete(given: dict[str, Any], stock: dict[str, Any]) -> Any:
    """`given` with defaults filled in. `stock` has values for settings that have no default."""
    from mlx_lm.utils import _get_classes

    fields = dataclasses.fields(_get_classes(given)[1])
    names = {field.name for field in fields}
    defaults = _published({"model_type": given["model_type"]})
    config = {name: defaults[name] for name in names if defaults.get(name) is not None}
    for field in fields:
        if field.name not in config and field.default is not dataclasses.MISSING:
            config[field.name] = field.default
        elif field.name not in config and field.default_factory is dataclasses.MISSING:
            config[field.name] = stock.get(field.name)
    config.update(given)
    if "text_config" in given:  # The text model inside a model that also sees or hears.
        config["text_config"] = {**_published(given["text_config"]), **given["text_config"]}
    return json.loads(json.dumps(config, default=str))


def _published(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults of transformers, with RoPE also spelled as in published configs."""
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


def try_out(folder: str, most_parameters: int) -> None:
    from mlx.utils import tree_flatten

    # Arrays are lazy, so this allocates nothing: a size that the shrinker missed may be in the billions.
    if sum(weight.size for _, weight in tree_flatten(build(folder).parameters())) > most_parameters:
        raise NotImplementedError("tiny-twin: the shrinker cannot make this architecture small")
    model = load_seeded(folder)
    try:
        uncached(model, [10, 11, 12])
    except TypeError:  # some have run only with a cache, against which they can still be held
        if not hasattr(model, "make_cache"):
            raise
        forward(model, [10, 11, 12], model.make_cache())
