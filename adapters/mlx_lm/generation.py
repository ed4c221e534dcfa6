"""Generation in mlx-lm: with a prompt cache, in batches, and with penalties."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.sessions import next_prompt, reusable_prefix_length

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        Answer,
        Batch,
        Penalty,
        Rows,
        Session,
    )
    from llm_conformance.fixtures.model import Model


def generate_greedy(model: Module, prompt: list[int], count: int, **options: Any) -> Answer:
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    steps = list(generate_step(mx.array(prompt), model, max_tokens=count, **options))
    return {"tokens": [token for token, _ in steps], "logits": [row.tolist() for _, row in steps]}


@operation(roles.Twin.next_logits, calls="generate_step")
def generate_by_default(model: Module, prompt: list[int]) -> Rows:
    """The logits of the first token that the runtime generates with its default settings."""
    return generate_greedy(model, prompt, 1)["logits"]


# Penalties are not tested here: `generate_step` gets only the new tokens, so it cannot see the cached ones.
@operation(
    roles.Twin.reuse,
    calls="generate_step(prompt_cache=cache)",
    options={"prefill_step_size": [3, 1]},
    recomputes="can_trim_prompt_cache reports that such a cache cannot be trimmed",
)
def prompt_cache(model: Module, session: Session, cold: bool = False) -> list[Answer]:
    """Keep one prompt cache, trimmed to the prefix that it shares with each prompt."""
    from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

    answers: list[Answer] = []
    cached_ids: list[int] = []
    cache = make_prompt_cache(model)
    for request in session["requests"]:
        prompt = next_prompt(answers, request)
        prefix_length = 0 if cold else reusable_prefix_length(cached_ids, prompt)
        to_trim = len(cached_ids) - prefix_length
        if not prefix_length or (to_trim and trim_prompt_cache(cache, to_trim) != to_trim):
            cache, prefix_length = make_prompt_cache(model), 0
        options = {} if cold else session["options"]
        answer = generate_greedy(
            model, prompt[prefix_length:], session["generate"], prompt_cache=cache, **options
        )
        answers.append({"prompt": prompt, "reused": prefix_length, **answer})
        cached_ids = prompt + answer["tokens"]
    return answers


# If prefill_batch_size is below the number of prompts, rows join a batch that is already generating.
@operation(
    roles.Twin.batch,
    calls="BatchGenerator",
    options={"prefill_step_size": [3, 1], "prefill_batch_size": [2, 1]},
)
def batch_generator(model: Module, batch: Batch, alone: bool = False) -> list[Answer]:
    from mlx_lm.generate import BatchGenerator

    if alone:
        step_size = batch["options"].get("prefill_step_size", 2048)
        return [
            generate_greedy(model, row, batch["generate"], prefill_step_size=step_size)
            for row in batch["prompts"]
        ]
    generator = BatchGenerator(model, max_tokens=batch["generate"], **batch["options"])
    answers: dict[int, Any] = {
        uid: {"tokens": [], "logits": []} for uid in generator.insert(batch["prompts"])
    }
    while responses := getattr(generator, "next_generated", generator.next)():
        for response in responses:
            answers[response.uid]["tokens"].append(response.token)
            answers[response.uid]["logits"].append(response.logprobs.tolist())
    return list(answers.values())


@provides(roles.ShortHead)
def short_head_of(model: Model, context: Context, embedding_rows: int, head_rows: int) -> Load:
    note = "mlx-lm has no model whose head is smaller than its embedding, so only its logits processors ran."
    return Load(random_logits, {"head_rows": head_rows}, (note,))


def random_logits(head_rows: int) -> Any:
    import numpy as np

    # An out-of-bounds write in one row shows up in the next row. An allocation over 32 MB gets its own
    # memory pages, so a write past the last row does not corrupt the heap.
    return np.random.default_rng(0).standard_normal((80, head_rows), np.float32)


@operation(
    roles.ShortHead.changed_logits,
    calls="make_logits_processors",
    options=[{"repetition_penalty": 1.5}, {"presence_penalty": 0.5}, {"frequency_penalty": 0.5}],
    effects=["repetition_penalty", "presence_penalty", "frequency_penalty"],
)
def logits_processors(logits: Any, case: Penalty) -> list[int]:
    import mlx.core as mx
    import numpy as np
    from mlx_lm.sample_utils import make_logits_processors

    changed = mx.array(logits)
    for processor in make_logits_processors(**case["options"]):
        changed = processor(mx.array(case["prompt"]), changed)
    return (logits != np.array(changed)).any(axis=0).nonzero()[0].tolist()
