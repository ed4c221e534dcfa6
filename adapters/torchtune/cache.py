"""Feed tokens through torchtune's cache. It cannot be trimmed, forked or saved, so it has no histories."""

from __future__ import annotations

from typing import Any

from llm_conformance.adapters.protocol import operation


@operation("twin.caches")
def caches(model: Any, _: None) -> list[dict[str, Any]]:
    return [{"name": "default"}, {"name": "after_reset"}]


@operation("twin.cached")
def cached(model: Any, chunks: list[list[int]], cache: str) -> list[Any]:
    import copy

    import torch

    # Caches live in the model, so use a copy that shares its weights.
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    weight, room = model.tok_embeddings.weight, sum(map(len, chunks)) + 3
    with weight.device:
        model.setup_caches(1, weight.dtype, decoder_max_seq_len=room)
        causal = torch.ones(room, room, dtype=torch.bool).tril()

    def feed(tokens: list[int], start: int) -> Any:
        positions = torch.arange(start, start + len(tokens), device=weight.device)[None]
        ids = torch.tensor([tokens], device=weight.device)
        return model(ids, mask=causal[positions], input_pos=positions)[0].float().cpu().numpy()

    if cache == "after_reset":
        feed([9, 10, 11], 0)
        model.reset_caches()
    return [feed(chunk, sum(map(len, chunks[:index]))) for index, chunk in enumerate(chunks)]
