"""The ways in which mlx-lm decodes: step by step, with a draft, and in a running batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import forward, letters_of
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import Answer, Arrivals, Batch


def erring_draft(model: Module) -> Any:
    """The same weights, but each fourth pass prefers the least likely token."""
    import copy
    import itertools

    signs, draft = itertools.cycle([1, 1, 1, -1]), copy.copy(model)
    call = {"__call__": lambda _, *ids, **cache: model(*ids, **cache) * next(signs)}
    draft.__class__ = type("Erring", (type(model),), call)
    return draft


def arguments_for(options: dict[str, Any]) -> dict[str, Any]:
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    arguments = dict(options)
    if "kv_bits" in options:
        arguments = {"kv_group_size": 32, "quantized_kv_start": 0} | arguments
    if "top_k" in options:
        arguments["sampler"] = make_sampler(temp=1.0, top_k=arguments.pop("top_k"))
    if "repetition_penalty" in options:
        penalty = {"repetition_penalty": arguments.pop("repetition_penalty"), "repetition_context_size": 4096}
        arguments["logits_processors"] = make_logits_processors(**penalty)
    return arguments


def answer_of(prompt: list[int], responses: list[Any]) -> Answer:
    tokens, rows = [each.token for each in responses], [each.logprobs.tolist() for each in responses]
    logprobs = [row[token] for row, token in zip(rows, tokens, strict=True)]
    return {"prompt": prompt, "tokens": tokens, "logits": rows, "logprobs": logprobs}


@operation(
    roles.Twin.steps,
    calls="stream_generate",
    options=[
        {"prefill_step_size": 3},
        {"draft_model": "erring"},
        {"kv_bits": 8, "quantized_kv_start": 6},
        {"max_kv_size": 512},  # more than any case fills
        {"top_k": 4},
        {"repetition_penalty": 1.5, "prefill_step_size": 3},
        {"draft_model": "erring", "num_draft_tokens": 4, "prefill_step_size": 3},
        {"draft_model": "erring", "repetition_penalty": 1.5},
        {"draft_model": "erring", "kv_bits": 8, "quantized_kv_start": 6},
    ],
    effects=["draft_model", "kv_bits", "max_kv_size"],
    quantizes={"kv_bits": 0.2},
)
def stream_generate(model: Module, batch: Batch) -> list[Answer]:
    from unittest.mock import patch

    import mlx.core as mx
    import mlx_lm

    answers, tokenizer = [], letters_of(model)
    mx.random.seed(0)
    for prompt in batch["prompts"]:
        options: dict[str, Any] = arguments_for(batch["options"]) | {"max_tokens": batch["generate"]}
        if "draft_model" in batch["options"]:
            options["draft_model"] = erring_draft(model)
        with patch.object(type(model), "__call__", autospec=True, side_effect=type(model).__call__) as spy:
            responses = list(mlx_lm.stream_generate(model, tokenizer, prompt, **options))
        cache = spy.call_args.kwargs["cache"]
        passes = {
            "drafted": sum(getattr(each, "from_draft", 0) for each in responses),
            "bits": [getattr(layer, "bits", None) for layer in cache],
            "max_size": [getattr(layer, "max_size", None) for layer in cache],
        }
        answers.append(answer_of(prompt, responses) | {"passes": passes})
    return answers


@operation(
    roles.Twin.continuous,
    calls="BatchGenerator.next",
    options=[
        {"prefill_step_size": 3},
        {"prefill_batch_size": 1, "completion_batch_size": 2},
        {"repetition_penalty": 1.5, "prefill_step_size": 3, "prefill_batch_size": 2},
    ],
    arrivals=["joins", "cached", "leaves", "withdrawn"],
)
def running_batch(model: Module, case: Arrivals) -> list[Answer]:
    from mlx_lm.generate import BatchGenerator
    from mlx_lm.models.cache import make_prompt_cache

    generator, rows = BatchGenerator(model, **arguments_for(case["options"])), case["rows"]
    places: dict[int, int] = {}  # by uid
    responses: list[list[Any]] = [[] for _ in rows]
    for step in range(sum(len(row["prompt"]) + row["generate"] + row.get("joins", 0) + 2 for row in rows)):
        for place, row in enumerate(rows):
            if row.get("joins", 0) == step:
                held, cache = row["prompt"][: row.get("cached", 0)], make_prompt_cache(model)
                if held:
                    forward(model, held, cache)
                rest = row["prompt"][len(held) :]
                own = {"samplers": [lambda logprobs: logprobs.argmax(-1)]} if place % 2 else {}
                [uid] = generator.insert([rest], [row["generate"]], caches=[cache], all_tokens=[held], **own)
                places[uid] = place
        for uid, place in places.items():
            if rows[place].get("withdrawn") == step + 1 - rows[place].get("joins", 0):
                generator.remove([uid])
        for response in generator.next()[1]:
            place = places[response.uid]
            responses[place].append(response)
            if len(responses[place]) == rows[place].get("leaves") and not response.finish_reason:
                generator.remove([response.uid])
    answered = zip(rows, responses, strict=True)
    return [answer_of(row["prompt"], each) for row, each in answered if each or "withdrawn" not in row]
