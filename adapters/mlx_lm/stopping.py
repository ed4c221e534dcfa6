"""Where mlx-lm ends rows that a logits processor makes say given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import letters_of
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.speeches import forced_id, next_id

if TYPE_CHECKING:
    from collections.abc import Callable

    from mlx.nn import Module

    from llm_conformance.adapters.values import Ending, Speech, Speeches


def forcing(choose: Callable[[list[int]], int]) -> Any:
    import mlx.core as mx

    return lambda seen, logits: 100.0 * (mx.arange(logits.shape[-1]) == choose(seen.tolist()))[None]


def forcing_row(row: Speech) -> Any:
    """Counts its calls, since releases differ in how much of the prompt a logits processor is given."""
    import itertools

    steps = itertools.count()
    return forcing(lambda _: forced_id(row, next(steps)))


@operation(roles.Twin.stops, calls="stream_generate", per_row=True)
def forced_stream_generate(model: Module, case: Speeches) -> list[Ending]:
    from mlx_lm import stream_generate

    endings: list[Ending] = []
    for row in case["rows"]:
        tokenizer = letters_of(model, stops=[id for [id] in row["stops"]])
        options = {"max_tokens": row["limit"], "logits_processors": [forcing_row(row)]}
        responses = list(stream_generate(model, tokenizer, row["prompt"], **options))
        reasons = "".join(each.finish_reason or "" for each in responses)
        endings.append({"tokens": [each.token for each in responses], "finish_reason": reasons})
    return endings


@operation(
    roles.Twin.stops,
    calls="BatchGenerator",
    options=[{"prefill_batch_size": 1, "completion_batch_size": 2}],
    per_row=True,
    stops_on_runs=True,
)
def forced_batch_generator(model: Module, case: Speeches) -> list[Ending]:
    from mlx_lm.generate import BatchGenerator, StopSequences

    generator, rows = BatchGenerator(model, **case["options"]), case["rows"]
    uids = generator.insert(
        [row["prompt"] for row in rows],
        [row["limit"] for row in rows],
        logits_processors=[[forcing_row(row)] for row in rows],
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
    from mlx_lm import batch_generate

    rows = case["rows"]
    tokenizer = letters_of(model, stops=[id for [id] in rows[0]["stops"]])
    options = {
        "max_tokens": rows[0]["limit"],
        "logits_processors": [forcing(lambda seen: next_id(rows, seen))],
    }
    response = batch_generate(model, tokenizer, [row["prompt"] for row in rows], **options)
    return [{"tokens": [ord(each) - 0x10000 for each in text if each != " "]} for text in response.texts]
