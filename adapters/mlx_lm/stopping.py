"""Tests where mlx-lm stops generating, using a logits processor that forces given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import one_character_tokenizer
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.forced_ids import forced_id_at_step, next_forced_id

if TYPE_CHECKING:
    from collections.abc import Callable

    from mlx.nn import Module

    from llm_conformance.adapters.values import Ending, ForcedRow, Speeches


def forcing_processor(choose_id: Callable[[list[int]], int]) -> Any:
    import mlx.core as mx

    def force(input_ids: Any, logits: Any) -> Any:
        is_forced = mx.arange(logits.shape[-1]) == choose_id(input_ids.tolist())
        return mx.where(is_forced, 100.0, 0.0)[None]

    return force


def forcing_processor_for_row(row: ForcedRow) -> Any:
    """Force one row's ids. This counts its calls, since releases pass it different amounts of the prompt."""
    import itertools

    steps = itertools.count()
    return forcing_processor(lambda _: forced_id_at_step(row, next(steps)))


@operation(roles.Twin.stops, calls="stream_generate", per_row=True)
def forced_stream_generate(model: Module, case: Speeches) -> list[Ending]:
    """Makes stream_generate emit given ids for each row, and returns where and why it stopped."""
    from mlx_lm import stream_generate

    endings: list[Ending] = []
    for row in case["rows"]:
        tokenizer = one_character_tokenizer(model, stops=[id for [id] in row["stops"]])
        options = {"max_tokens": row["limit"], "logits_processors": [forcing_processor_for_row(row)]}
        responses = list(stream_generate(model, tokenizer, row["prompt"], **options))
        reasons = "".join(response.finish_reason or "" for response in responses)
        endings.append({"tokens": [response.token for response in responses], "finish_reason": reasons})
    return endings


@operation(
    roles.Twin.stops,
    calls="BatchGenerator",
    options=[{"prefill_batch_size": 1, "completion_batch_size": 2}],
    per_row=True,
    stops_on_runs=True,
)
def forced_batch_generator(model: Module, case: Speeches) -> list[Ending]:
    """Makes each row of a BatchGenerator emit given ids, and returns where and why the row stopped."""
    from mlx_lm.generate import BatchGenerator, StopSequences

    generator, rows = BatchGenerator(model, **case["options"]), case["rows"]
    uids = generator.insert(
        [row["prompt"] for row in rows],
        [row["limit"] for row in rows],
        logits_processors=[[forcing_processor_for_row(row)] for row in rows],
        stop_sequences=[StopSequences(row["stops"]) for row in rows],
    )
    endings: dict[int, Any] = {uid: {"tokens": [], "finish_reason": ""} for uid in uids}
    for _ in range(2 * sum(row["limit"] for row in rows)):
        for response in generator.next_generated():
            endings[response.uid]["tokens"].append(response.token)
            endings[response.uid]["finish_reason"] += response.finish_reason or ""
    return list(endings.values())


@operation(roles.Twin.stops, calls="batch_generate", drops_stop=True)
def forced_batch_generate(model: Module, case: Speeches) -> list[Ending]:
    """Makes each row of batch_generate emit given ids, and returns the ids up to where it stopped."""
    from mlx_lm import batch_generate

    rows = case["rows"]
    tokenizer = one_character_tokenizer(model, stops=[id for [id] in rows[0]["stops"]])
    options = {
        "max_tokens": rows[0]["limit"],
        "logits_processors": [forcing_processor(lambda input_ids: next_forced_id(rows, input_ids))],
    }
    response = batch_generate(model, tokenizer, [row["prompt"] for row in rows], **options)
    return [{"tokens": [ord(char) - 0x10000 for char in text if char != " "]} for text in response.texts]
