"""What the shrinker needs to know from the release under test."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.transformers.model import load_model, load_seeded, uncached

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
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def complete(given: dict[str, Any], stock: dict[str, Any]) -> Any:
    """`given` with every default filled in, as a decoder. transformers has them all, and needs no `stock`."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(**given).to_dict()
    # BERT and BART and their kin are causal only when told so.
    config.update(model_type=given["model_type"], is_decoder=True, is_encoder_decoder=False)
    return json.loads(json.dumps(config, default=str))


def try_out(folder: str, most_parameters: int) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):  # a size that the shrinker missed may be in the billions
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if sum(weight.numel() for weight in model.parameters()) > most_parameters:
        raise NotImplementedError("tiny-twin: the shrinker cannot make this architecture small")
    uncached(load_seeded(folder), [10, 11, 12])
