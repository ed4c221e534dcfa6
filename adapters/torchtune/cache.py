"""Feeds tokens through torchtune's cache. It cannot be trimmed, forked or saved, so `history` is omitted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from torchtune.modules import TransformerDecoder

    from llm_conformance.adapters.values import (
        CacheClass,
        Logits,
    )


@operation(roles.Twin.caches)
def caches(model: TransformerDecoder, _: None) -> list[CacheClass]:
    return [{"name": "default"}, {"name": "after_reset"}]


@operation(roles.Twin.cached, calls="model(tokens, input_pos=..., mask=...)")
def cached(model: TransformerDecoder, chunks: list[list[int]], cache: str) -> list[Logits]:
    import copy

    import torch

    # Caches live in the model, so use a copy that shares its weights.
    state_dict = model.state_dict()
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    weight, max_length = model.tok_embeddings.weight, sum(map(len, chunks)) + 3
    with weight.device:
        model.setup_caches(1, weight.dtype, decoder_max_seq_len=max_length)
        causal_mask = torch.ones(max_length, max_length, dtype=torch.bool).tril()

    def forward(tokens: list[int], start: int) -> Any:
        positions = torch.arange(start, start + len(tokens), device=weight.device)[None]
        ids = torch.tensor([tokens], device=weight.device)
        return model(ids, mask=causal_mask[positions], input_pos=positions)[0].float().cpu().numpy()

    if cache == "after_reset":  # like a trainer that loads a checkpoint after its weights have diverged
        with model.tok_embeddings.register_forward_hook(lambda _, __, embeddings: embeddings * torch.nan):
            forward([9] * max_length, 0)  # a mask does not hide NaN, so the reset must clear every entry
        model.load_state_dict(state_dict)
        model.reset_caches()
    return [forward(chunk, sum(map(len, chunks[:index]))) for index, chunk in enumerate(chunks)]
