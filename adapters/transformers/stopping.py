"""Tests where `generate` stops, using a logits processor that forces given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.forced_ids import next_forced_id, strip_padding
from llm_conformance.adapters.transformers.cache import supports_past_recording
from llm_conformance.adapters.transformers.decoding import generation_arguments

if TYPE_CHECKING:
    from collections.abc import Callable

    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from llm_conformance.adapters.values import Beam, BeamSearch, Ending, Speeches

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
    roles.Twin.beams,
    calls="model.generate",
    options=[
        {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 1.0, "early_stopping": False},
        {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 1.0, "early_stopping": "never"},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0, "early_stopping": "never"},
        {"num_beams": 2, "num_return_sequences": 1, "length_penalty": 2.0, "early_stopping": False},
    ],
    when=supports_past_recording,  # older releases decide differently when a search is done
    expected=lambda _: True,
)
def scored_beam_search(
    model: PreTrainedModel, case: BeamSearch, score: Callable[[list[int]], dict[int, float]]
) -> list[Beam]:
    import torch

    def replace_scores(ids: Any, scores: Any) -> Any:
        replaced = torch.full_like(scores, -1e4)
        for row, logprobs in zip(replaced, map(score, ids.tolist()), strict=True):
            row[list(logprobs)] = scores.new_tensor(list(logprobs.values()))
        return replaced

    ids, pad_id = torch.tensor(case["prompts"], device=model.device), 1
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=case["generate"],
        eos_token_id=case["stops"],
        pad_token_id=pad_id,
        logits_processor=[replace_scores],
        output_scores=True,
        return_dict_in_generate=True,
        **generation_arguments(model, case["options"]),
    )
    rows = strip_padding(output.sequences[:, ids.shape[1] :].tolist(), pad_id)
    logprobs = model.compute_transition_scores(output.sequences, output.scores, output.beam_indices).sum(1)
    return [
        {"tokens": row["tokens"], "score": beam_score.item(), "logprob": logprob.item()}
        for row, beam_score, logprob in zip(rows, output.sequences_scores, logprobs, strict=True)
    ]


@operation(
    roles.Tokenizer.stop_strings,
    calls="model.generate(stop_strings=...)",
    options=[{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}],
)
def generate_until(tokenizer: PreTrainedTokenizerBase, case: Speeches) -> list[Ending]:
    from unittest.mock import patch

    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    if case.get("only_used_tokens"):
        ids = [id for row in case["rows"] for id in row["prompt"] + row["says"] + row["stops"][0]]
        vocabulary = dict(zip(tokenizer.convert_ids_to_tokens(ids), ids, strict=True))
    else:
        vocabulary = tokenizer.get_vocab()
    model = LlamaForCausalLM(LlamaConfig(vocab_size=max(999, *vocabulary.values()) + 1, **sizes)).eval()
    with patch.object(tokenizer, "get_vocab", return_value=vocabulary):
        return generate_forced_ids(model, case, stop_strings=case["stop_strings"], tokenizer=tokenizer)
