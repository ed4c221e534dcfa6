"""Where `generate` ends rows that a logits processor makes say given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.speeches import next_id, without_padding
from llm_conformance.adapters.transformers.decoding import arguments_for

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from llm_conformance.adapters.values import Ending, Speeches

DRAFTS = {"assistant_model", "prompt_lookup_num_tokens"}


def say(model: PreTrainedModel, case: Speeches, **more: Any) -> list[Ending]:
    import torch

    rows = case["rows"]
    if len(rows) > 1 and DRAFTS & set(case["options"]):  # one at a time
        return [say(model, case | {"rows": [row]}, **more)[0] for row in rows]

    def force(ids: Any, scores: Any) -> Any:
        chosen = torch.tensor([[next_id(rows, seen)] for seen in ids.tolist()], device=scores.device)
        return torch.full_like(scores, -100).scatter(1, chosen, 0)

    stops = [id for [id] in rows[0]["stops"]]
    pad = min(set(range(1, 999)).difference(stops, *(row["prompt"] + row["says"] for row in rows)))
    ids = torch.tensor([row["prompt"] for row in rows], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=rows[0]["limit"],
        eos_token_id=stops,
        pad_token_id=pad,
        forced_eos_token_id=None,
        logits_processor=[force],
        **arguments_for(model, case["options"]) | more,
    )
    return without_padding(output[:, ids.shape[1] :].tolist(), pad)


@operation(
    roles.Twin.stops,
    calls="model.generate",
    options=[{"num_beams": 2}, {"assistant_model": "erring"}, {"prompt_lookup_num_tokens": 3}, {"top_k": 4}],
)
def forced_generate(model: PreTrainedModel, case: Speeches) -> list[Ending]:
    return say(model, case)


@operation(
    roles.Tokenizer.stop_strings,
    calls="model.generate(stop_strings=...)",
    options=[{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}],
)
def generate_until(tokenizer: PreTrainedTokenizerBase, case: Speeches) -> list[Ending]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).eval()
    return say(model, case, stop_strings=case["stop_strings"], tokenizer=tokenizer)
