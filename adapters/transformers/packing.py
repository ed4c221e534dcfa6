"""Packs samples into one row as transformers' padding-free training does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import Logits


def run_packed(model: PreTrainedModel, samples: list[list[int]], **collator_options: bool) -> list[Logits]:
    from transformers import DataCollatorWithFlattening

    # The collator's documentation asks for this with RoBERTa and its relatives.
    skips_pad = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
    start = {"position_ids_start": model.config.pad_token_id + 1} if skips_pad else {}
    batch = DataCollatorWithFlattening(**collator_options, **start)([{"input_ids": ids} for ids in samples])
    del batch["labels"]
    batch = {name: value.to(model.device) if hasattr(value, "to") else value for name, value in batch.items()}
    logits = model(**batch, use_cache=False).logits[0].float().cpu()
    return [part.numpy() for part in logits.split([len(sample) for sample in samples])]


def packs_without_flash_attention(_: object) -> bool:
    """Older releases documented packing only for FlashAttention."""
    import importlib.util

    spec = importlib.util.find_spec("transformers.masking_utils")
    return bool(spec) and hasattr(
        importlib.import_module("transformers.masking_utils"), "find_packed_sequence_indices"
    )


@operation(
    roles.Twin.packed,
    when=packs_without_flash_attention,
    calls="model(**DataCollatorWithFlattening()(samples))",
)
def packed_by_positions(model: PreTrainedModel, samples: list[list[int]]) -> list[Logits]:
    return run_packed(model, samples)


@operation(
    roles.Twin.packed,
    when=packs_without_flash_attention,
    calls="model(...) with the collator's seq_idx and cu_seq_lens",
)
def packed_with_boundaries(model: PreTrainedModel, samples: list[list[int]]) -> list[Logits]:
    return run_packed(model, samples, return_flash_attn_kwargs=True, return_seq_idx=True)
