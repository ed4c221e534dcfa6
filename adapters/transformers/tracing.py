"""Records the forward passes of `generate`, and reads its optional outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.cache import supports_past_recording
from llm_conformance.adapters.transformers.decoding import NEVER_STOP
from llm_conformance.adapters.transformers.model import with_eager_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import Answer, Batch

ALL_OUTPUTS = dict.fromkeys(["output_hidden_states", "output_attentions", "return_dict_in_generate"], True)


def draft_model_by_token(model: PreTrainedModel, options: dict[str, Any]) -> PreTrainedModel:
    """A draft model with the same weights, which negates its logits after each id that is a multiple of 3."""

    def negate(_: Any, __: Any, inputs: dict[str, Any], output: Any) -> None:
        output.logits[inputs["input_ids"][:, -output.logits.shape[1] :] % 3 == 0] *= -1

    draft = with_eager_attention(model)
    settings = {name: value for name, value in options.items() if name.startswith("num_assistant_tokens")}
    draft.generation_config.update(assistant_confidence_threshold=0, **settings)
    draft.register_forward_hook(negate, with_kwargs=True)
    return draft


@operation(
    roles.Twin.steps,
    calls="model.generate(output_hidden_states=True)",
    options=[
        {"prefill_chunk_size": 4, "max_length": "total"},
        {"inputs_embeds": "prompt"},
        {"inputs_embeds": "prompt", "max_length": "total"},
        {"num_beams": 2, "num_return_sequences": 1},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "by_token", "num_assistant_tokens": 3},
        {
            "assistant_model": "by_token",
            "num_assistant_tokens": 1,
            "num_assistant_tokens_schedule": "heuristic",
        },
    ],
    plain_only=True,
    when=supports_past_recording,
    expected=lambda _: True,
)
def traced_generate(model: PreTrainedModel, batch: Batch) -> list[Answer]:
    model = with_eager_attention(model)  # the others return no attention weights
    return [trace_prompt(model, prompt, batch["generate"], batch["options"]) for prompt in batch["prompts"]]


def trace_prompt(model: PreTrainedModel, prompt: list[int], count: int, options: dict[str, Any]) -> Answer:
    """The logits are computed from the hidden states that `generate` returns."""
    import torch

    ids, embedding, fed = torch.tensor([prompt], device=model.device), model.get_input_embeddings(), []
    arguments = options | NEVER_STOP | ALL_OUTPUTS | {"attention_mask": torch.ones_like(ids)}
    arguments |= {"max_length": len(prompt) + count} if "max_length" in options else {"max_new_tokens": count}
    if "assistant_model" in options:
        arguments["assistant_model"] = draft_model_by_token(model, options)
    with embedding.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0][0].tolist())):
        arguments |= {"inputs_embeds": embedding(ids)} if "inputs_embeds" in options else {"input_ids": ids}
        output = model.generate(**arguments)
    tokens = output.sequences[0, 0 if "inputs_embeds" in options else len(prompt) :].tolist()
    rows = output.beam_indices[0] if "num_beams" in options else [0] * len(tokens)
    states = [layers[-1][row, -1] for layers, row in zip(output.hidden_states, rows, strict=False)]
    answer: Answer = {
        "prompt": prompt,
        "tokens": tokens,
        "logits": model.lm_head(torch.stack(states)).cpu().numpy(),
        "prompt_counts": {"the number of keys at the first step": output.attentions[0][0].shape[-1]},
        "token_counts": {
            "the length of hidden_states": len(output.hidden_states),
            "the length of attentions": len(output.attentions),
            "one more than the cache's length after the prompt": output.cache.get_seq_length()
            - len(prompt)
            + 1,
        },
    }
    return answer if "num_beams" in options else answer | {"fed": fed}
