"""Generation in transformers: with a reused cache, and in padded batches."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.sessions import next_prompt, reusable_prefix_length
from llm_conformance.adapters.transformers.cache import try_crop
from llm_conformance.adapters.transformers.model import with_eager_attention

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from llm_conformance.adapters.values import (
        Answer,
        Batch,
        Penalty,
        Rows,
        Session,
    )
    from llm_conformance.fixtures.model import Model

# These override a model's own generation config.
GENERATION_DEFAULTS = {
    "use_cache": True,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
SHORT_HEAD_CONFIG = {
    "pad_token_id": None,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "cross_attention_layers": [1],
    "rope_scaling": {"rope_type": "default"},
}


def pad_id_of(model: PreTrainedModel) -> int:
    return getattr(model.config, "pad_token_id", None) or 0


def generate_greedy(
    model: PreTrainedModel, ids: list[list[int]], mask: list[list[int]], count: int, **options: Any
) -> tuple[list[Answer], Cache]:
    """Generate exactly `count` tokens per row. Returns each row's result, and the cache."""
    import torch

    inputs = {"attention_mask": torch.tensor(mask, device=model.device)}
    output = model.generate(
        torch.tensor(ids, device=model.device),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=10**7,  # never generated
        forced_eos_token_id=None,
        pad_token_id=pad_id_of(model),
        output_scores=True,
        return_dict_in_generate=True,
        **GENERATION_DEFAULTS | inputs | options,
    )
    logits = torch.stack(output.scores, dim=1).float().cpu().numpy()
    tokens = output.sequences[:, len(ids[0]) :].tolist()
    answers: list[Answer] = [{"tokens": row, "logits": logits[index]} for index, row in enumerate(tokens)]
    return answers, output.get("cache", output.get("past_key_values"))


@operation(roles.Twin.next_logits)
def generate_by_default(model: PreTrainedModel, prompt: list[int]) -> Rows:
    """The logits of the first token that the runtime generates with its default settings."""
    import torch

    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    return output.logits[0].float().cpu().numpy()


def require_cache_argument(model: PreTrainedModel) -> None:
    if not {"cache", "past_key_values"} & model.forward.__annotations__.keys():
        raise NotImplementedError("generate-with-cache")


@operation(
    roles.Twin.reuse,
    calls="model.generate(past_key_values=cache)",
    options={"prefill_chunk_size": [3, 1], "prompt_lookup_num_tokens": [3, 1], "assistant_model": ["itself"]},
    sampling={"repetition_penalty": [1.5]},
    effects=["prefill_chunk_size", "prompt_lookup_num_tokens", "assistant_model", "repetition_penalty"],
    recomputes="`crop` raises an explanatory error on a full sliding window or a recurrent state",
)
def warm_generate(model: PreTrainedModel, session: Session, cold: bool = False) -> list[Answer]:
    """Pass each `generate` call the previous call's cache, cropped to the prefix that they share."""
    require_cache_argument(model)
    answers: list[Answer] = []
    cached_ids: list[int] = []
    cache, pass_lengths = None, []
    with model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: pass_lengths.append(ids[0].numel())
    ):
        for request in session["requests"]:
            prompt = next_prompt(answers, request)
            options = session["sampling"] | ({} if cold else session["options"])
            if "assistant_model" in options:
                options["assistant_model"] = model
            prefix_length = 0 if cold else reusable_prefix_length(cached_ids, prompt)
            if prefix_length and (
                prefix_length == len(cached_ids) or try_crop(cache, len(cached_ids) - prefix_length)
            ):
                options["past_key_values"] = cache
            pass_lengths.clear()
            [answer], cache = generate_greedy(
                model, [prompt], [[1] * len(prompt)], session["generate"], **options
            )
            cached_ids = prompt + answer["tokens"][:-1]
            answers.append(
                {
                    "prompt": prompt,
                    "passes": pass_lengths[:],
                    "reused": max(len(cached_ids) - sum(pass_lengths), 0),
                    **answer,
                }
            )
    return answers


def pad_batch(pad_id: int, batch: Batch, left: bool = True) -> tuple[list[list[int]], list[list[int]]]:
    """Input ids and attention mask, padded as a tokenizer would, including `pad_to_multiple_of`."""
    multiple = batch["options"].get("pad_to_multiple_of", 1)
    width = max(map(len, batch["prompts"]))
    width += -width % multiple

    def pad_row(row: list[int], value: int) -> list[int]:
        padding = [value] * (width - len(row))
        return padding + row if left else row + padding

    ids = [pad_row(row, pad_id) for row in batch["prompts"]]
    mask = [pad_row([1] * len(row), 0) for row in batch["prompts"]]
    return ids, mask


@operation(
    roles.Twin.batch,
    calls="model.generate(attention_mask=mask)",
    options={
        "pad_to_multiple_of": [8, 3],
        "prefill_chunk_size": [3, 1],
        "cache_implementation": ["static"],
        "attention_mask": [None],  # the mask is then inferred from the pad id
    },
    pads_only=["pad_to_multiple_of"],
)
def left_padded_generate(model: PreTrainedModel, batch: Batch, alone: bool = False) -> list[Answer]:
    count = batch["generate"]
    options = {name: value for name, value in batch["options"].items() if name != "pad_to_multiple_of"}
    if alone:
        return [
            generate_greedy(model, [row], [[1] * len(row)], count, **options)[0][0]
            for row in batch["prompts"]
        ]
    return generate_greedy(model, *pad_batch(pad_id_of(model), batch), count, **options)[0]


def needs_position_ids(model: PreTrainedModel) -> bool:
    """The caller must pass position ids, except to RoBERTa-like models, which derive them from the pad id."""
    derives_positions = any(
        hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
    )
    return "position_ids" in model.forward.__annotations__ and not derives_positions


@operation(
    roles.Twin.batch,
    calls="model(ids, attention_mask=mask)",
    options={"pad_to_multiple_of": [8, 3], "padding_side": ["left"], "attn_implementation": ["eager"]},
    pads_only=["pad_to_multiple_of", "padding_side", "attn_implementation"],
)
def padded_forward(model: PreTrainedModel, batch: Batch, alone: bool = False) -> list[Answer]:
    import torch

    if "attn_implementation" in batch["options"]:
        model = with_eager_attention(model)
    if alone:
        return [
            padded_forward(model, batch | {"prompts": [row], "options": {}})[0] for row in batch["prompts"]
        ]
    rows = pad_batch(pad_id_of(model), batch, left="padding_side" in batch["options"])
    ids, mask = (torch.tensor(values, device=model.device) for values in rows)
    inputs = {"attention_mask": mask, "use_cache": False}
    if needs_position_ids(model):
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(ids, **inputs).logits.float()
    return [
        {"tokens": [], "logits": row[row_mask == 1].cpu().numpy()}
        for row, row_mask in zip(logits, mask, strict=True)
    ]


@provides(roles.ShortHead)
def short_head_of(model: Model, context: Context, embedding_rows: int, head_rows: int) -> Load:
    note = "A tiny Mllama decoder stood in for the model, with the same numbers of embedding and head rows."
    return Load(build_short_head_model, {"embedding_rows": embedding_rows, "head_rows": head_rows}, (note,))


def build_short_head_model(embedding_rows: int, head_rows: int) -> PreTrainedModel:
    import copy

    import torch
    from transformers.models.mllama.modeling_mllama import MllamaForCausalLM, MllamaTextConfig

    torch.manual_seed(0)
    model = MllamaForCausalLM(MllamaTextConfig(vocab_size=head_rows, **copy.deepcopy(SHORT_HEAD_CONFIG)))
    model.set_input_embeddings(torch.nn.Embedding(embedding_rows, 16))
    return model.eval()


@operation(
    roles.ShortHead.changed_logits,
    options=[
        {},
        {"repetition_penalty": 1.5},
        {"encoder_repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"prompt_lookup_num_tokens": 2},
    ],
    effects=[
        "repetition_penalty",
        "encoder_repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
    ],
)
def penalised_generate(model: PreTrainedModel, case: Penalty) -> list[int]:
    import torch

    output_flags = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(
        torch.tensor([case["prompt"]]), max_new_tokens=3, **output_flags, **case["options"]
    )
    return (output.scores[0][0] != output.logits[0][0]).nonzero().flatten().tolist()
