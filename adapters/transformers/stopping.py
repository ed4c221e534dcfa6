"""Tests where `generate` stops, using a logits processor that forces given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.forced_ids import next_forced_id, strip_padding
from llm_conformance.adapters.transformers.decoding import generation_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from llm_conformance.adapters.values import Ending, Speeches

ASSISTED_DECODING_OPTIONS = {"assistant_model", "prompt_lookup_num_tokens"}


def generate_forced_ids(model: PreTrainedModel, case: Speeches, **extra_arguments: Any) -> list[Ending]:
    import torch

    rows = case["rows"]
    if len(rows) > 1 and ASSISTED_DECODING_OPTIONS & set(case["options"]):  # these need a batch size of 1
        return [generate_forced_ids(model, case | {"rows": [row]}, **extra_arguments)[0] for row in rows]

    def force_next_ids(ids: Any, scores: Any) -> Any:
        forced_ids = torch.tensor(
            [[next_forced_id(rows, row_ids)] for row_ids in ids.tolist()], device=scores.device
        )
        return torch.full_like(scores, -100).scatter(1, forced_ids, 0)

    stops = [id for [id] in rows[0]["stops"]]
    pad_id = min(set(range(1, 999)).difference(stops, *(row["prompt"] + row["says"] for row in rows)))
    ids = torch.tensor([row["prompt"] for row in rows], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=rows[0]["limit"],
        eos_token_id=stops,
        pad_token_id=pad_id,
        forced_eos_token_id=None,
        logits_processor=[force_next_ids],
        **generation_arguments(model, case["options"]) | extra_arguments,
    )
    return strip_padding(output[:, ids.shape[1] :].tolist(), pad_id)


@operation(
    roles.Twin.stops,
    calls="model.generate",
    options=[{"num_beams": 2}, {"assistant_model": "erring"}, {"prompt_lookup_num_tokens": 3}, {"top_k": 4}],
)
def forced_generate(model: PreTrainedModel, case: Speeches) -> list[Ending]:
    return generate_forced_ids(model, case)


@operation(
    roles.Tokenizer.stop_strings,
    calls="model.generate(stop_strings=...)",
    options=[{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}],
)
def generate_until(tokenizer: PreTrainedTokenizerBase, case: Speeches) -> list[Ending]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).eval()
    return generate_forced_ids(model, case, stop_strings=case["stop_strings"], tokenizer=tokenizer)
