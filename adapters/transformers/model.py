"""Loads a model in transformers, and runs it without a cache."""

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

    # Old releases accept only `torch_dtype`, and new ones still accept it.
    model = AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
    )
    return move_to_device(model, device).requires_grad_(False)


def move_to_device(model: PreTrainedModel, device: str) -> PreTrainedModel:
    if device != "cpu":  # otherwise `generate` with a static cache recompiles for each shape
        model.generation_config.disable_compile = True
    return model.to(device).eval()


def load_random_model(
    folder: str, seed: int = 0, device: str = "cpu", dtype: str = "float32"
) -> PreTrainedModel:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = AutoModelForCausalLM.from_config(config, torch_dtype=getattr(torch, dtype))
    if dtype != "float32":  # cast the float32 weights, since another dtype gives other random numbers
        model.load_state_dict(load_random_model(folder, seed).state_dict())
        return move_to_device(model, device).requires_grad_(False)
    # Leave frozen tables, such as sinusoidal position embeddings, unchanged.
    for weight in [
        parameter.requires_grad_(False) for parameter in model.parameters() if parameter.requires_grad
    ]:
        if weight.ndim > 1:  # The usual standard deviation of 0.02 would hide cache bugs.
            weight.normal_(0, weight.shape[-1] ** -0.5)
        elif weight.is_floating_point():  # Gates that are initialized to zero would disable their branch.
            weight.add_(0.1 * torch.randn_like(weight))
    return move_to_device(model, device)


@operation(roles.Twin.uncached)
def uncached(model: PreTrainedModel, tokens: list[int]) -> Logits:
    import torch

    output = model(torch.tensor([tokens], device=model.device), use_cache=False)
    return output.logits[0].float().cpu().numpy()


def with_eager_attention(model: PreTrainedModel) -> PreTrainedModel:
    """A copy that shares the weights. Eager attention builds its mask through a different code path."""
    import copy

    eager = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    eager.config._attn_implementation = "eager"
    return eager


@operation(roles.Twin.uncached, calls="model(ids) with eager attention")
def uncached_eager(model: PreTrainedModel, tokens: list[int]) -> Logits:
    return uncached(with_eager_attention(model), tokens)
