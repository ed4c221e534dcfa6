"""Generation in torchtune, which pads on the left and recognizes padding by its id."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.forced_ids import forced_id_at_step, strip_padding

if TYPE_CHECKING:
    from torchtune.modules import TransformerDecoder

    from llm_conformance.adapters.values import (
        Answer,
        Batch,
        Ending,
        Penalty,
        Rows,
        Speeches,
    )
    from llm_conformance.fixtures.model import Model


@operation(roles.Twin.next_logits, calls="generation.generate")
def generate_by_default(model: TransformerDecoder, prompt: list[int]) -> Rows:
    """The logits of the first token that the runtime generates with its default settings."""
    import torch
    from torchtune.generation import generate

    ids = torch.tensor(prompt, device=model.tok_embeddings.weight.device)
    return generate(model, ids, max_generated_tokens=1)[1][0].float().cpu().numpy()


def run_generate(model: TransformerDecoder, batch: Batch, **options: Any) -> list[Answer]:
    import copy

    import torch
    from torchtune.data import left_pad_sequence
    from torchtune.generation import generate

    weight, count = model.tok_embeddings.weight, batch["generate"]
    pad_id = min(set(range(len(weight))).difference(*batch["prompts"]))
    prompts = [torch.tensor(row, device=weight.device) for row in batch["prompts"]]
    ids = left_pad_sequence(prompts, batch_first=True, padding_value=pad_id)
    if batch["options"].get("kv_cache"):  # Caches live in the model, so use a copy that shares its weights.
        model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        with weight.device:
            model.setup_caches(len(ids), weight.dtype, decoder_max_seq_len=ids.shape[1] + count)
    if not options.get("rng"):
        torch.manual_seed(0)
    options.setdefault("top_k", batch["options"].get("top_k", 1))
    tokens, logits = generate(model, ids, max_generated_tokens=count, pad_id=pad_id, **options)
    new_tokens = tokens[:, ids.shape[1] :].tolist()
    new_logits = logits[:, -len(new_tokens[0]) :].float().cpu().numpy()
    return [{"tokens": row, "logits": new_logits[index]} for index, row in enumerate(new_tokens)]


@operation(roles.Twin.batch, calls="generation.generate", options={"kv_cache": [True]})
def left_padded_generate(model: TransformerDecoder, batch: Batch, alone: bool = False) -> list[Answer]:
    if alone:
        return [run_generate(model, batch | {"prompts": [row]})[0] for row in batch["prompts"]]
    return run_generate(model, batch)


@operation(
    roles.Twin.steps,
    calls="generation.generate",
    options=[{"kv_cache": True}, {"top_k": 4}, {"kv_cache": True, "top_k": 4, "rng": 0}],
)
def plain_generate(model: TransformerDecoder, batch: Batch) -> list[Answer]:
    import torch

    rng = torch.Generator(model.tok_embeddings.weight.device).manual_seed(0)
    answers = run_generate(model, batch, rng=rng if "rng" in batch["options"] else None)
    return [answer | {"prompt": row} for answer, row in zip(answers, batch["prompts"], strict=True)]


@operation(roles.Twin.steps, calls="generation.generate with temperature=2e-5", plain_only=True)
def generate_at_low_temperature(model: TransformerDecoder, batch: Batch) -> list[Answer]:
    """This is greedy without `top_k`. The scaled logits would overflow in half precision."""
    answers = run_generate(model, batch, temperature=2e-5, top_k=None)
    return [answer | {"prompt": row} for answer, row in zip(answers, batch["prompts"], strict=True)]


@operation(roles.Twin.stops, calls="generation.generate", options=[{"kv_cache": True}])
def forced_generate(model: TransformerDecoder, case: Speeches) -> list[Ending]:
    """torchtune has no logits processors, so a forward hook forces the ids. It pads finished rows with 0."""
    import itertools

    import torch

    rows, steps = case["rows"], itertools.count()

    def force_next_ids(_: Any, __: Any, logits: Any) -> Any:
        step = next(steps)
        forced_ids = torch.tensor([forced_id_at_step(row, step) for row in rows])
        return torch.nn.functional.one_hot(forced_ids, logits.shape[-1])[:, None].to(logits)

    prompts, stops = [row["prompt"] for row in rows], [id for [id] in rows[0]["stops"]]
    batch: Batch = {"prompts": prompts, "generate": rows[0]["limit"], "options": case["options"]}
    with model.register_forward_hook(force_next_ids):
        return strip_padding(
            [answer["tokens"] for answer in run_generate(model, batch, stop_tokens=stops)], 0
        )


@provides(roles.ShortHead)
def short_head_of(model: Model, context: Context, embedding_rows: int, head_rows: int) -> Load:
    note = "A tiny Llama decoder stood in for the model, with its FusionEmbedding and its vocabulary sizes."
    return Load(build_short_head_model, {"embedding_rows": embedding_rows, "head_rows": head_rows}, (note,))


def build_short_head_model(embedding_rows: int, head_rows: int) -> TransformerDecoder:
    import torch
    from torchtune.models.llama3 import llama3
    from torchtune.modules.model_fusion import FusionEmbedding

    torch.manual_seed(0)
    model = llama3(head_rows, num_layers=1, num_heads=2, num_kv_heads=2, embed_dim=16, max_seq_len=64)
    model.tok_embeddings = FusionEmbedding(head_rows, embedding_rows - head_rows, 16)
    return model.eval()


@operation(roles.ShortHead.changed_logits, calls="generation.generate", options=[{}, {"rng": 0}])
def sampled_generate(model: TransformerDecoder, case: Penalty) -> list[int]:
    """torchtune has no penalties, so `generate` must return the model's logits unchanged."""
    import torch
    from torchtune.generation import generate

    ids = torch.tensor([case["prompt"]])
    options = {name: torch.Generator().manual_seed(seed) for name, seed in case["options"].items()}
    logits = generate(model, ids, max_generated_tokens=3, **options)[1][0, -3]
    return (~torch.isclose(logits, model(ids)[0, -1], atol=1e-4)).nonzero().flatten().tolist()
