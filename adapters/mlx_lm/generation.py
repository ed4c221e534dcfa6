"""Generation in mlx-lm: on a prompt cache, in batches, and under penalties."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.sessions import next_prompt, reusable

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

CANNOT_TRIM = "can_trim_prompt_cache says that such a cache cannot be trimmed"


def greedy(model: Module, prompt: list[int], count: int, **options: Any) -> Answer:
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    steps = list(generate_step(mx.array(prompt), model, max_tokens=count, **options))
    return {"tokens": [token for token, _ in steps], "logits": [row.tolist() for _, row in steps]}


@operation(roles.Twin.next_logits, calls="generate_step")
def generate_by_default(model: Module, prompt: list[int]) -> Rows:
    return greedy(model, prompt, 1)["logits"]


# No penalties: `generate_step` is given only the new tokens, so it cannot know the earlier ones.
@operation(
    roles.Twin.reuse,
    calls="generate_step(prompt_cache=cache)",
    options={"prefill_step_size": [3, 1]},
    recomputes=CANNOT_TRIM,
)
def prompt_cache(model: Module, session: Session, cold: bool = False) -> list[Answer]:
    """Keep one prompt cache, trimmed to the prefix that it shares with each prompt."""
    from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

    answers: list[Answer] = []
    held: list[int] = []
    cache = make_prompt_cache(model)
    for request in session["requests"]:
        prompt = next_prompt(answers, request)
        shared = 0 if cold else reusable(held, prompt)
        extra = len(held) - shared
        if not shared or (extra and trim_prompt_cache(cache, extra) != extra):
            cache, shared = make_prompt_cache(model), 0
        options = {} if cold else session["options"]
        answer = greedy(model, prompt[shared:], session["generate"], prompt_cache=cache, **options)
        answers.append({"prompt": prompt, "reused": shared, **answer})
        held = prompt + answer["tokens"]
    return answers


# With a prefill batch smaller than the whole, rows join one that is already generating.
@operation(
    roles.Twin.batch,
    calls="BatchGenerator",
    options={"prefill_step_size": [3, 1], "prefill_batch_size": [2, 1]},
)
def batch_generator(model: Module, batch: Batch, alone: bool = False) -> list[Answer]:
    from mlx_lm.generate import BatchGenerator

    if alone:
        size = batch["options"].get("prefill_step_size", 2048)
        return [greedy(model, row, batch["generate"], prefill_step_size=size) for row in batch["prompts"]]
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
def short_head(model: Model, context: Context, embedding_rows: int, head_rows: int) -> Load:
    note = "mlx-lm has no model with a short head, so its logits processors were called directly."
    return Load(some_logits, {"head_rows": head_rows}, (note,))


def some_logits(head_rows: int) -> Any:
    import numpy as np

    # A write past one row shows in the next. Over 32 MB get pages of their own, so the last spares the heap.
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
