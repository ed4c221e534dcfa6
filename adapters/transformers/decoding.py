"""The decoding modes of transformers: greedy, sampling, beam search, assisted, and continuous batching."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.transformers.generation import GENERATION_DEFAULTS
from llm_conformance.adapters.transformers.model import with_eager_attention

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from llm_conformance.adapters.values import Answer, Arrivals, Batch

# A model's own generation config may ban tokens, which the uncached reference would not reflect.
NO_TOKEN_BANS = {"encoder_no_repeat_ngram_size": 0, "min_length": 0} | dict.fromkeys(
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "forced_bos_token_id"]
)
NEVER_STOP = {"eos_token_id": 10**7, "forced_eos_token_id": None, "pad_token_id": 0}
CONTINUOUS_BATCH_SIZES = {"page_size": 4, "num_blocks": 512, "max_batch_tokens": 64}
# The manager creates only the processors that its own config needs. With top_k=1 it is still greedy.
SAMPLING_PROCESSORS = {"do_sample": True, "temperature": 0.5, "top_k": 1, "top_p": 0.5}
GREEDY_REQUEST = {"temperature": 1.0, "top_k": 1, "top_p": 1.0}


def inaccurate_draft_model(model: PreTrainedModel) -> PreTrainedModel:
    """A draft model with the same weights, which negates its logits on every third forward pass."""
    import copy
    import itertools

    draft = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    draft.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    signs = itertools.cycle([1, 1, -1])
    draft.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits * next(signs))
    return draft


def generation_arguments(model: PreTrainedModel, options: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = (
        GENERATION_DEFAULTS | NO_TOKEN_BANS | {"do_sample": "top_k" in options} | options
    )
    if "assistant_model" in options:
        arguments["assistant_model"] = inaccurate_draft_model(model)
    if "streamer" in options:
        from unittest.mock import Mock

        arguments["streamer"] = Mock(spec=["put", "end"])
    if options.get("cache_implementation") == "quantized":
        arguments["cache_config"] = {"backend": "fp8"}
    return arguments


@operation(
    roles.Twin.steps,
    calls="model.generate",
    options=[
        {"num_beams": 3},
        {"prefill_chunk_size": 3},
        {"assistant_model": "erring"},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
        {"cache_implementation": "quantized"},
        {"top_k": 4, "num_return_sequences": 2},
        {"repetition_penalty": 1.5},
        {"use_cache": False},
        {"attn_implementation": "eager"},
        {"assistant_model": "erring", "repetition_penalty": 1.5},
        {"assistant_model": "erring", "top_k": 4},
        {"num_beams": 3, "prefill_chunk_size": 3},
        {"num_beams": 3, "top_k": 8},
        {"streamer": "ids"},
        {"assistant_model": "erring", "streamer": "ids"},
    ],
    effects=["assistant_model", "cache_implementation=quantized"],
    quantizes={"cache_implementation=quantized": 1.0},
)
def generate(model: PreTrainedModel, batch: Batch) -> list[Answer]:
    if len(batch["prompts"]) > 1 and {"assistant_model", "prompt_lookup_num_tokens"} & set(batch["options"]):
        # Assisted decoding supports only a batch size of 1.
        answers = [generate_batch(model, batch | {"prompts": [row]})[0] for row in batch["prompts"]]
    else:
        answers = generate_batch(model, batch)
    return answers


def generate_batch(model: PreTrainedModel, batch: Batch) -> list[Answer]:
    import torch

    options, pass_lengths = batch["options"], []
    ids, num_beams = torch.tensor(batch["prompts"], device=model.device), options.get("num_beams", 1)
    arguments = generation_arguments(model, options)
    arguments |= NEVER_STOP
    if "attn_implementation" in options:
        model = with_eager_attention(model)
        del arguments["attn_implementation"]
    if "top_k" in options:
        arguments |= {"top_p": 1.0, "temperature": 1.0}
    if num_beams > 1:
        arguments |= {"length_penalty": 1.0}
    arguments.setdefault("num_return_sequences", num_beams)
    torch.manual_seed(0)
    with model.register_forward_hook(lambda _, __, output: pass_lengths.append(output.logits.shape[1])):
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=batch["generate"],
            output_logits=True,
            output_scores=True,
            return_dict_in_generate=True,
            **arguments,
        )
    logits = torch.stack(output.scores if "repetition_penalty" in options else output.logits, dim=1).float()
    sequences = output.sequences
    if "streamer" in options:
        arguments["streamer"].end.assert_called_once()
        sequences = torch.cat(
            [call.args[0].view(len(ids), -1) for call in arguments["streamer"].put.mock_calls], 1
        )
    answers: list[Answer] = []
    for index, row in enumerate(sequences.tolist()):
        tokens = row[ids.shape[1] :]
        # Each step's logits are in the row of the parent beam.
        row_logits = (
            logits[output.beam_indices[index], range(len(tokens))] if num_beams > 1 else logits[index]
        )
        answers.append(
            {
                "prompt": row[: ids.shape[1]],
                "tokens": tokens,
                "logits": row_logits.cpu().numpy(),
                "passes": pass_lengths,
            }
        )
    if num_beams > 1:
        transition_scores = model.compute_transition_scores(
            output.sequences, output.scores, output.beam_indices
        )
        for answer, logprobs, mean_logprob in zip(
            answers, transition_scores.tolist(), output.sequences_scores, strict=True
        ):
            answer.update({"logprobs": logprobs, "score": mean_logprob.item() * len(logprobs)})
    elif not options:
        transition_scores = model.compute_transition_scores(
            output.sequences, output.scores, normalize_logits=True
        )
        for answer, logprobs in zip(answers, transition_scores.tolist(), strict=True):
            answer["logprobs"] = logprobs
    return answers


def has_continuous_batching_config(_: object) -> bool:
    import transformers

    return hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size")


def request_arguments(options: dict[str, Any]) -> dict[str, Any]:
    sampling = {name: type(value)(options[name]) for name, value in GREEDY_REQUEST.items() if name in options}
    arguments: dict[str, Any] = GREEDY_REQUEST | sampling if sampling else {}
    if "stop_below" in options:
        arguments["eos_token_id"] = list(range(options["stop_below"]))
    if "streaming" in options:
        arguments["streaming"] = True
    return arguments


# A low max_requests_per_batch makes requests join as others finish. A low max_batch_tokens splits prompts.
@operation(
    roles.Twin.continuous,
    options=[
        {"max_requests_per_batch": 2},
        {"max_batch_tokens": 6},
        {"scheduler_type": "prefill_first", "max_requests_per_batch": 2, "max_batch_tokens": 6},
    ],
    arrivals=["joins"],
    row_options={
        "top_k": [4, 2, 16],
        "temperature": [0.7, 2.0],
        "top_p": [0.8, 0.6],
        "stop_below": [64, 20],
        "streaming": [1],
    },
    when=has_continuous_batching_config,
    expected=lambda _: True,
)
def continuous_batching(model: PreTrainedModel, case: Arrivals) -> list[Answer]:
    from unittest.mock import patch

    import torch
    from transformers import ContinuousBatchingConfig, GenerationConfig

    if not (model._supports_attention_backend and model._supports_sdpa):
        raise NotImplementedError("paged-attention")
    samples = any(row.get("options", {}).keys() & GREEDY_REQUEST.keys() for row in case["rows"])
    settings = (
        CONTINUOUS_BATCH_SIZES | case["options"] | ({"per_request_processors": True} if samples else {})
    )
    config = ContinuousBatchingConfig(**settings, return_logprobs=True, auto_switch_to_flash=False)
    sampling = SAMPLING_PROCESSORS if samples else {"do_sample": False}
    generation_config, finished = GenerationConfig(**sampling, eos_token_id=-1), dict[str, Any]()
    torch.manual_seed(0)
    context_manager = model.continuous_batching_context_manager(
        generation_config, continuous_batching_config=config, warmup=False
    )
    with patch("gc.collect"), context_manager as manager:  # gc.collect takes longer than the batch
        # The manager cannot be stepped, so rows that join late are added when the others have finished.
        for late in (False, True):
            rows = {
                str(index): row for index, row in enumerate(case["rows"]) if bool(row.get("joins")) == late
            }
            for request_id, row in rows.items():
                own = request_arguments(row.get("options", {}))
                manager.add_request(row["prompt"], request_id, max_new_tokens=row["generate"], **own)
            while rows.keys() - finished.keys():
                if result := manager.get_result(timeout=0.1):
                    if result.error:
                        raise RuntimeError(result.error)
                    if result.is_finished():
                        finished[result.request_id] = result
                elif not manager.is_running():
                    raise RuntimeError(manager.background_thread_status.fatal_error)
    results = [finished[str(index)] for index in range(len(finished))]
    return [
        {
            "prompt": result.prompt_ids,
            "tokens": result.generated_tokens,
            "logits": [[] for _ in result.generated_tokens],
            "logprobs": result.logprobs,
            "renormalized": samples,
        }
        for result in results
    ]
