"""Runs the user's own weights, or those of their source, in transformers."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.transformers.model import load_model, uncached
from llm_conformance.fixtures.formats.lora import lora_factors, lora_updates, strip_model_prefix
from llm_conformance.fixtures.formats.safetensors_file import weight_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import Continuation, TopIds
    from llm_conformance.fixtures.model import Model


@provides(roles.Checkpoint)
def checkpoint_of(model: Model, context: Context, source: str = "") -> Load:
    from llm_conformance.adapters.shared.checkpoints import is_mlx_model, weights_folder

    selected = {"source": model.source, "base": model.base}.get(source) or model
    if selected.is_gguf_only or is_mlx_model(selected):
        whose = "the source" if source else "the model"
        raise Unsupported(f"{whose} is in llama.cpp's or MLX's format, which is not run in transformers")
    arguments = {"folder": weights_folder(selected), "device": context.device, "dtype": context.dtype}
    if source == "base" and model.source:
        return Load(load_merged, arguments | {"adapter": model.source.folder})
    return Load(load_model, arguments, theirs=not source)


def load_merged(folder: str, adapter: Path, device: str, dtype: str) -> PreTrainedModel:
    """With a PEFT or an MLX adapter, merged in float32 whatever the model's type."""
    from safetensors.torch import load_file

    model = load_model(folder, device, dtype)
    weights = {
        strip_model_prefix(name): weight for name, weight in model.named_parameters(remove_duplicate=False)
    }
    stored = {
        name: value.float().to(device)
        for file in weight_files(adapter)
        for name, value in load_file(file).items()
    }
    for target, update in lora_updates(adapter).items():
        if target not in weights or "partial" in update:
            raise NotImplementedError(f"adapter-merge: {target}")
        merged = stored[update["replacement"]] if "replacement" in update else weights[target].float()
        if "a" in update:
            left, right = lora_factors(update, stored[update["a"]], stored[update["b"]])
            merged = merged + left @ right
        if "magnitude" in update:
            merged = merged * stored[update["magnitude"]].reshape(-1, 1) / merged.norm(dim=1, keepdim=True)
        weights[target].data = merged.to(weights[target].dtype)
    return model


def top_ids(logits: Any, top: int) -> TopIds:
    best = logits.float().log_softmax(-1).topk(min(top, logits.shape[-1]))
    return [
        [[id, float(best.values[step, rank])] for rank, id in enumerate(ids)]
        for step, ids in enumerate(best.indices.tolist())
    ]


@operation(roles.Checkpoint.greedy, calls="generate")
def greedy(model: PreTrainedModel, tokens: list[int], steps: int, top: int) -> TopIds:
    """Without the penalties that the model's generation config may ask for."""
    import torch

    ids = torch.tensor([tokens], device=model.device)
    options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return top_ids(torch.cat(output.logits), top)


@operation(roles.Checkpoint.scores, calls="model(ids)")
def scores(model: PreTrainedModel, case: Continuation, top: int) -> TopIds:
    import torch

    logits = uncached(model, case["prompt"] + case["answer"][:-1])
    return top_ids(torch.from_numpy(logits[-len(case["answer"]) :]), top)
