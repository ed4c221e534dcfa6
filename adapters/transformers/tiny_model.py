"""Builds a tiny test model with the transformers release under test."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.transformers.model import load_model, load_random_model, uncached

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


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
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def fill_config_defaults(given: dict[str, Any], fallbacks: dict[str, Any]) -> Any:
    """`given` as a decoder, with defaults filled in. transformers has them all, so `fallbacks` is unused."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(**given).to_dict()
    # BERT-like and BART-like models are causal only with these settings.
    config.update(model_type=given["model_type"], is_decoder=True, is_encoder_decoder=False)
    return json.loads(json.dumps(config, default=str))


def check_config_runs(folder: str, max_parameters: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):  # if a size was not scaled down, there may be billions of parameters
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if sum(weight.numel() for weight in model.parameters()) > max_parameters:
        raise NotImplementedError("tiny-twin: llm-conformance cannot scale this architecture down")
    uncached(load_random_model(folder), [10, 11, 12])
