"""Old releases of torchtune, whose API differs from the current one.

Each replacement keeps the name of the operation that it replaces, so stored cases replay on any release.
"""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.torchtune import cache, generation, tiny_model
from llm_conformance.adapters.torchtune.model import build_model

if TYPE_CHECKING:
    from torchtune.modules import TransformerDecoder

    from llm_conformance.adapters.values import (
        Logits,
        Penalty,
        Rows,
    )
    from llm_conformance.fixtures.model import Model

# Before 0.6, Phi-3's converter takes no head counts, and splits the fused projection in three equal parts.


def has_old_phi3_converter() -> bool:
    from torchtune.models.phi3 import phi3_hf_to_tune

    return len(inspect.signature(phi3_hf_to_tune).parameters) == 1


@provides(roles.Twin)
def twin_of(model: Model, context: Context, seed: int = 0, scale: int = 1, dtype: str | None = None) -> Load:
    load = tiny_model.twin_of(model, context, seed, scale, dtype)
    if model.model_type != "phi3" or not context.call(has_old_phi3_converter):
        return load
    settings = load.arguments["settings"]
    if settings["num_heads"] != settings["num_kv_heads"]:
        raise Unsupported("this release of torchtune cannot convert a Phi-3 with grouped-query attention")
    arguments = {name: load.arguments[name] for name in ("folder", "settings", "device", "dtype")}
    return replace(load, function=load_phi3_model, arguments=arguments)


def load_phi3_model(folder: str, settings: dict[str, Any], device: str, dtype: str) -> TransformerDecoder:
    from pathlib import Path

    import torch
    from safetensors.torch import load_file
    from torchtune.models.phi3 import phi3_hf_to_tune

    model = build_model("phi3", settings)
    weights = {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}
    model.load_state_dict(phi3_hf_to_tune(weights))
    return model.to(device, getattr(torch, dtype))


# In 0.3.0 the decoder builds its own attention mask, and `generate` returns no logits.


def builds_own_mask(model: TransformerDecoder) -> bool:
    return "decoder_max_seq_len" not in inspect.signature(model.setup_caches).parameters


@operation(roles.Twin.cached, when=builds_own_mask, replaces=cache.cached)
def cached(model: TransformerDecoder, chunks: list[list[int]], cache: str) -> list[Logits]:
    import copy

    import torch

    # Caches live in the model, so use a copy that shares its weights.
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    weight = model.tok_embeddings.weight
    with weight.device:
        model.setup_caches(1, weight.dtype)

    def forward(tokens: list[int], start: int) -> Any:
        positions = torch.arange(start, start + len(tokens), device=weight.device)
        ids = torch.tensor([tokens], device=weight.device)
        return model(ids, input_pos=positions)[0].float().cpu().numpy()

    if cache == "after_reset":
        forward([9, 10, 11], 0)
        model.reset_caches()
    return [forward(chunk, sum(map(len, chunks[:index]))) for index, chunk in enumerate(chunks)]


@operation(roles.Twin.next_logits, when=builds_own_mask, replaces=generation.generate_by_default)
def generate_by_default(model: TransformerDecoder, prompt: list[int]) -> Rows:
    raise NotImplementedError("generate-logits")


@operation(
    roles.ShortHead.changed_logits, when=builds_own_mask, replaces=generation.sampled_generate, options=[{}]
)
def sampled_generate(model: TransformerDecoder, case: Penalty) -> list[int]:
    raise NotImplementedError("generate-logits")
