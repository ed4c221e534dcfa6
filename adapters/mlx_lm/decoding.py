"""mlx-lm's decoding modes: step by step, speculative, and continuous batching."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import forward, has_stop_sequences, one_character_tokenizer
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import Answer, Arrivals, Batch, ContinuousBatchRequest


def inaccurate_draft_model(model: Module) -> Any:
    """A draft model with the same weights, which negates its logits on every fourth forward pass."""
    import copy
    import itertools

    signs, draft = itertools.cycle([1, 1, 1, -1]), copy.copy(model)
    methods = {"__call__": lambda _, *ids, **cache: model(*ids, **cache) * next(signs)}
    draft.__class__ = type("InaccurateDraft", (type(model),), methods)
    return draft


def with_quantization_defaults(options: dict[str, Any]) -> dict[str, Any]:
    defaults = {"kv_group_size": 32, "quantized_kv_start": 0} if "kv_bits" in options else {}
    return defaults | options


def generation_arguments(options: dict[str, Any]) -> dict[str, Any]:
    import mlx.core as mx
    from mlx_lm.sample_utils import make_logits_processors, make_sampler

    arguments = with_quantization_defaults(options)
    if "top_k" in options:
        arguments["sampler"] = make_sampler(temp=1.0, top_k=arguments.pop("top_k"))
    if "rank" in options:
        rank = arguments.pop("rank")
        arguments["sampler"] = lambda logprobs: mx.argsort(logprobs, axis=-1)[..., -rank]
    if "repetition_penalty" in options:
        penalty = {"repetition_penalty": arguments.pop("repetition_penalty"), "repetition_context_size": 4096}
        arguments["logits_processors"] = make_logits_processors(**penalty)
    return arguments


def answer_from_responses(prompt: list[int], responses: list[Any]) -> Answer:
    tokens, rows = (
        [response.token for response in responses],
        [response.logprobs.tolist() for response in responses],
    )
    logprobs = [row[token] for row, token in zip(rows, tokens, strict=True)]
    return {"prompt": prompt, "tokens": tokens, "logits": rows, "logprobs": logprobs}


@operation(
    roles.Twin.steps,
    calls="stream_generate",
    options=[
        {"prefill_step_size": 3},
        {"draft_model": "erring"},
        {"kv_bits": 8, "quantized_kv_start": 6},
        {"max_kv_size": 512},  # larger than any test input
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

    answers, tokenizer = [], one_character_tokenizer(model)
    mx.random.seed(0)
    for prompt in batch["prompts"]:
        options: dict[str, Any] = generation_arguments(batch["options"]) | {"max_tokens": batch["generate"]}
        if "draft_model" in batch["options"]:
            options["draft_model"] = inaccurate_draft_model(model)
        with patch.object(type(model), "__call__", autospec=True, side_effect=type(model).__call__) as spy:
            responses = list(mlx_lm.stream_generate(model, tokenizer, prompt, **options))
        cache = spy.call_args.kwargs["cache"]
        passes = {
            "drafted": sum(getattr(response, "from_draft", 0) for response in responses),
            "bits": [getattr(layer, "bits", None) for layer in cache],
            "max_size": [getattr(layer, "max_size", None) for layer in cache],
        }
        answers.append(answer_from_responses(prompt, responses) | {"passes": passes})
    return answers


def cache_of_prefix(model: Module, row: ContinuousBatchRequest) -> Any:
    from mlx_lm.models.cache import make_prompt_cache

    cache = make_prompt_cache(model)
    if "cached" in row:
        forward(model, row["prompt"][: row["cached"]], cache)
    return cache


def insert_request(generator: Any, row: ContinuousBatchRequest, batch_options: dict[str, Any]) -> int:
    """Passes only what the request sets itself, so that the generator's defaults apply to the rest."""
    own, cached = row.get("options", {}), row.get("cached", 0)
    effective, rest = generation_arguments(batch_options | own), row["prompt"][cached:]
    arguments: dict[str, Any] = {"max_tokens": [row["generate"]]}
    if cached:
        arguments |= {
            "caches": [cache_of_prefix(generator.model, row)],
            "all_tokens": [row["prompt"][:cached]],
        }
    if own.keys() & {"rank", "top_k"}:
        arguments["samplers"] = [effective["sampler"]]
    if "repetition_penalty" in own:
        arguments["logits_processors"] = [effective["logits_processors"]]
    if "stop_below" in own:
        from mlx_lm.generate import StopSequences

        arguments["stop_sequences"] = [StopSequences([[id] for id in range(own["stop_below"])])]
    if size := own.get("segment"):
        segments = [rest[start : start + size] for start in range(0, len(rest), size)]
        return generator.insert_segments([segments], **arguments)[0]
    return generator.insert([rest], **arguments)[0]


@operation(
    roles.Twin.continuous,
    calls="BatchGenerator.next",
    options=[
        {"prefill_step_size": 3},
        {"prefill_batch_size": 1, "completion_batch_size": 2, "rank": 2},
        {"repetition_penalty": 1.5, "prefill_step_size": 3, "prefill_batch_size": 2},
    ],
    arrivals=["joins", "cached", "leaves", "withdrawn"],
    row_options={
        "rank": [3, 1, 2],
        "top_k": [4, 2],
        "repetition_penalty": [2.0, 1.2],
        "stop_below": [64, 20],
        "segment": [2, 3],
    },
)
def running_batch(model: Module, case: Arrivals) -> list[Answer]:
    import mlx.core as mx
    from mlx_lm.generate import BatchGenerator

    mx.random.seed(0)
    generator, rows = BatchGenerator(model, **generation_arguments(case["options"])), case["rows"]
    index_by_uid: dict[int, int] = {}
    responses: list[list[Any]] = [[] for _ in rows]
    max_steps = sum(len(row["prompt"]) + row["generate"] + row.get("joins", 0) + 2 for row in rows)
    for step in range(max_steps):
        for index, row in enumerate(rows):
            if row.get("joins", 0) == step:
                index_by_uid[insert_request(generator, row, case["options"])] = index
        for uid, index in index_by_uid.items():
            if rows[index].get("withdrawn") == step + 1 - rows[index].get("joins", 0):
                generator.remove([uid])
        for response in generator.next()[1]:
            index = index_by_uid[response.uid]
            responses[index].append(response)
            if len(responses[index]) == rows[index].get("leaves") and not response.finish_reason:
                generator.remove([response.uid])
    return [
        answer_from_responses(row["prompt"], row_responses)
        for row, row_responses in zip(rows, responses, strict=True)
        if row_responses or "withdrawn" not in row
    ]


@operation(
    roles.Twin.continuous,
    calls="batch_generate",
    arrivals=["cached"],
    plain_only=True,
    when=has_stop_sequences,
    expected=lambda _: True,
)
def whole_batch(model: Module, case: Arrivals) -> list[Answer]:
    from mlx_lm import batch_generate

    rows = case["rows"]
    response = batch_generate(
        model,
        one_character_tokenizer(model, stops=[10**7]),  # never generated
        [row["prompt"][row.get("cached", 0) :] for row in rows],
        prompt_caches=[cache_of_prefix(model, row) for row in rows],
        max_tokens=[row["generate"] for row in rows],
        return_token_ids=True,
        return_logprobs=True,
    )
    return [
        {"prompt": row["prompt"], "tokens": tokens, "logits": [[] for _ in tokens], "logprobs": logprobs}
        for row, tokens, logprobs in zip(rows, response.token_ids, response.logprobs, strict=True)
    ]
