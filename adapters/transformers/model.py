"""Load a model in transformers, and run it without a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import (
        Logits,
    )


def load_model(folder: str, device: str = "cpu", dtype: str = "float32") -> PreTrainedModel:
    import torch
    from transformers import AutoModelForCausalLM

    # Old releases know only `torch_dtype`, and new ones still take it.
    model = AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
    )
    return placed(model, device).requires_grad_(False)


def placed(model: PreTrainedModel, device: str) -> PreTrainedModel:
    if device != "cpu":  # or with a static cache, `generate` compiles anew for each shape
        model.generation_config.disable_compile = True
    return model.to(device).eval()


def load_seeded(folder: str, seed: int = 0, device: str = "cpu", dtype: str = "float32") -> PreTrainedModel:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = AutoModelForCausalLM.from_config(config, torch_dtype=getattr(torch, dtype))
    if dtype != "float32":  # in which other numbers would be drawn
        model.load_state_dict(load_seeded(folder, seed).state_dict())
        return placed(model, device).requires_grad_(False)
    # A frozen table, such as that of sinusoidal positions, is no weight.
    for weight in [each.requires_grad_(False) for each in model.parameters() if each.requires_grad]:
        if weight.ndim > 1:  # The usual deviation of 0.02 would hide a cache's faults.
            weight.normal_(0, weight.shape[-1] ** -0.5)
        elif weight.is_floating_point():  # Opens the gates that start at zero.
            weight.add_(0.1 * torch.randn_like(weight))
    return placed(model, device)


@operation(roles.Twin.uncached)
def uncached(model: PreTrainedModel, tokens: list[int]) -> Logits:
    import torch

    output = model(torch.tensor([tokens], device=model.device), use_cache=False)
    return output.logits[0].float().cpu().numpy()


def with_eager_attention(model: PreTrainedModel) -> PreTrainedModel:
    """A copy that shares its weights. Eager attention takes another kind of mask, from other code."""
    import copy

    eager = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    eager.config._attn_implementation = "eager"
    return eager


@operation(roles.Twin.uncached, calls="model(ids) with eager attention")
def uncached_eager(model: PreTrainedModel, tokens: list[int]) -> Logits:
    return uncached(with_eager_attention(model), tokens)
