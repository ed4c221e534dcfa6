"""Records the forward passes of `stream_generate`, and the counts that it reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.decoding import answer_from_responses, generation_arguments
from llm_conformance.adapters.mlx_lm.model import has_stop_sequences, one_character_tokenizer
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import Answer, Batch


@operation(
    roles.Twin.steps,
    calls="stream_generate",
    options=[
        {"prefill_step_size": 3, "prompt": "text", "rank": 2},
        {"prefill_step_size": 3, "input_embeddings": "prompt"},
        {"prefill_step_size": 3, "draft_model": "by_token", "num_draft_tokens": 3},
        {"draft_model": "by_token", "num_draft_tokens": 1, "rank": 2},
    ],
    plain_only=True,
    refusals=["Model does not support input embeddings."],
    when=has_stop_sequences,
    expected=lambda _: True,
)
def traced_generate(model: Module, batch: Batch) -> list[Answer]:
    return [trace_prompt(model, prompt, batch["generate"], batch["options"]) for prompt in batch["prompts"]]


def trace_prompt(model: Module, prompt: list[int], count: int, options: dict[str, Any]) -> Answer:
    """The draft model has the same weights, and negates its logits after each id that is a multiple of 3."""
    import copy
    import functools
    from unittest.mock import patch

    import mlx.core as mx
    import mlx_lm

    forward_pass, fed, progress = type(model).__call__, [], []

    @functools.wraps(forward_pass)
    def traced_pass(self: Module, ids: Any, **inputs: Any) -> Any:
        if self is not model:
            return forward_pass(self, ids, **inputs) * mx.where(ids % 3 == 0, -1, 1)[..., None]
        fed.append(ids[0].tolist())
        return forward_pass(self, ids, **inputs)

    arguments = generation_arguments(options) | {"tokenizer": one_character_tokenizer(model)}
    arguments["prompt"] = "".join(chr(0x10000 + id) for id in prompt) if "prompt" in options else prompt
    if "input_embeddings" in options:  # these replace the prompt's ids
        arguments |= {
            "input_embeddings": model.model.embed_tokens(mx.array(prompt)),
            "prompt": [0] * len(prompt),
        }
    if "draft_model" in options:
        arguments["draft_model"] = copy.copy(model)
    arguments["prompt_progress_callback"] = lambda *counts: progress.append(counts)
    with patch.object(type(model), "__call__", traced_pass):
        responses = list(mlx_lm.stream_generate(model, max_tokens=count, **arguments))
    answer = answer_from_responses(prompt, responses)
    answer["prompt_counts"] = {"prompt_tokens": responses[-1].prompt_tokens}
    if "draft_model" not in options:  # speculative decoding reports no progress
        answer["prompt_counts"]["the final progress"] = progress[-1][0]
    answer["token_counts"] = {
        "the last generation_tokens": responses[-1].generation_tokens,
        "the number of distinct generation_tokens": len(
            {response.generation_tokens for response in responses}
        ),
        "the tokens in its text": sum(len(response.text.replace(" ", "")) for response in responses),
    }
    return answer if "input_embeddings" in options else answer | {"fed": fed}
