"""Loads a model in torchtune, and runs it without a cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from torchtune.modules import TransformerDecoder

    from llm_conformance.adapters.values import (
        Logits,
    )


def build_model(family: str, settings: dict[str, Any]) -> TransformerDecoder:
    import importlib

    builder = getattr(importlib.import_module(f"torchtune.models.{family}"), family)
    return builder(**settings).eval().requires_grad_(False)


def load_model(
    folder: str, family: str, settings: dict[str, Any], converter: str, device: str, dtype: str
) -> TransformerDecoder:
    import pkgutil
    from pathlib import Path

    import torch
    from safetensors.torch import load_file

    model = build_model(family, settings)
    weights = {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}
    heads, kv_heads, embed_dim = (settings[key] for key in ("num_heads", "num_kv_heads", "embed_dim"))
    head_dim_argument = [settings["head_dim"]] if "head_dim" in settings else []
    weights = pkgutil.resolve_name(converter)(weights, heads, kv_heads, embed_dim, *head_dim_argument)
    weights.setdefault("output.weight", weights["tok_embeddings.weight"])  # a tied head is not stored
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model.to(device, getattr(torch, dtype))


def load_random_model(
    family: str, settings: dict[str, Any], seed: int, device: str, dtype: str
) -> TransformerDecoder:
    import torch

    torch.manual_seed(seed)
    model = build_model(family, settings)
    for weight in model.parameters():
        if weight.ndim > 1:  # Smaller weights would hide cache bugs.
            weight.normal_(0, weight.shape[-1] ** -0.5)
    return model.to(device, getattr(torch, dtype))


@operation(roles.Twin.uncached)
def uncached(model: TransformerDecoder, tokens: list[int]) -> Logits:
    """Caches are never set up on this model. If they were only disabled, an unmasked pass would not be
    causal.
    """
    import torch

    return model(torch.tensor([tokens], device=model.tok_embeddings.weight.device))[0].float().cpu().numpy()


@operation(roles.Twin.packed, calls="model(tokens, mask=create_block_causal_mask(seq_lens), input_pos=...)")
def packed(model: TransformerDecoder, samples: list[list[int]]) -> list[Logits]:
    """As the recipes do with a packed dataset, where flex attention is not available."""
    import torch
    from torchtune.modules.attention_utils import create_block_causal_mask

    device, lengths = model.tok_embeddings.weight.device, [len(sample) for sample in samples]
    tokens = torch.tensor([[token for sample in samples for token in sample]], device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    mask = create_block_causal_mask([torch.tensor(lengths, device=device)])
    return [
        part.numpy() for part in model(tokens, mask=mask, input_pos=positions)[0].float().cpu().split(lengths)
    ]
