"""Helpers for runtimes that read config.json themselves."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from llm_conformance.adapters.errors import Unsupported

if TYPE_CHECKING:
    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model


def config_folder(model: Model) -> Asset:
    """The model's folder, provided that its config has a model type and needs no custom code."""
    if model.folder is None or not re.fullmatch(r"[\w-]+", model.model_type or ""):
        raise Unsupported("the model has no config.json with a model_type")
    if "model_file" in model.config:
        raise Unsupported("the model's config.json refers to custom code, which is never run")
    return model.folder
