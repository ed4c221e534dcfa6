"""Feed tokens through the caches of transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from llm_conformance.adapters.values import (
        BatchHistory,
        CacheClass,
        History,
        Logits,
    )

STEPS = ["trim", "fork", "reset"]  # It has no format for saving a cache.
BATCH_STEPS = ["reorder", "select", "repeat", "trim"]  # Nor can it merge caches.
# How cache_utils.py refuses to crop a window that is full, or a state that it did not record.
CANNOT_GO_BACK = ("does not track past states", "beyond the recorded history", "more tokens than its")
WARM_UP = list(range(20, 60))


@operation(roles.Twin.caches)
def caches(model: PreTrainedModel, _: None) -> list[CacheClass]:
    """The default is dynamic, sliding, chunked or recurrent, layer by layer."""
    # The other models build their masks from the input's length, which a static cache exceeds.
    static = getattr(model, "_can_compile_fullgraph", False) or getattr(
        model, "_supports_static_cache", False
    )
    return [
        {"name": "default", "steps": STEPS, "batch_steps": BATCH_STEPS},
        # Its batch has one size for good.
        {"name": "static", "steps": STEPS, "batch_steps": ["reorder", "trim"], "offered": static},
        # The default again, with each pass told its positions, as in `generate`.
        {"name": "positioned", "offered": counts_from_zero(model)},
        {
            "name": "fp8",
            "steps": ["fork"],
            "batch_steps": ["reorder", "select", "repeat"],
            "quantized": True,
            "tolerance": 5e-2,
            "holds_first": WARM_UP,
        },
    ]


def counts_from_zero(model: PreTrainedModel) -> bool:
    """Whether the model takes position ids, and 0, 1, 2 are what it would assume."""
    import torch

    if "position_ids" not in model.forward.__annotations__:
        return False
    ids, positions = (torch.tensor([row], device=model.device) for row in ([10, 11, 12], [0, 1, 2]))
    try:
        told = model(ids, use_cache=False, position_ids=positions).logits
    except Exception:  # it takes them in another shape, if gaps.toml lists it
        return False
    return bool(torch.equal(told, model(ids, use_cache=False).logits))


def new_cache(model: PreTrainedModel, kind: str, room: int, rows: int = 1) -> Any:
    import transformers

    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=room)
    if kind == "fp8":
        # The first pass sets the scale and reads unquantized values, so all runs share one.
        return feed_rows(model, [WARM_UP] * rows, transformers.QuantizedCache("fp8", model.config))[1]
    return None  # The model makes the one that suits its layers.


def feed_rows(model: PreTrainedModel, rows: list[list[int]], cache: Cache, **inputs: Any) -> Any:
    import torch

    names = model.forward.__annotations__
    name = next((n for n in ("cache", "cache_params", "state") if n in names), "past_key_values")
    output = model(torch.tensor(rows, device=model.device), use_cache=True, **{name: cache}, **inputs)
    if output.get(name) is None:
        raise NotImplementedError("cache-output")
    return output.logits.float().cpu().numpy(), output[name]


def feed(model: PreTrainedModel, tokens: list[int], cache: Cache, **inputs: Any) -> Any:
    logits, cache = feed_rows(model, [tokens], cache, **inputs)
    return logits[0], cache


def positions(model: PreTrainedModel, earlier: list[Any], chunk: list[int]) -> Any:
    import torch

    return torch.arange(len(chunk), device=model.device)[None] + sum(map(len, earlier))


@operation(roles.Twin.cached, calls="model(ids, past_key_values=cache)")
def cached(model: PreTrainedModel, chunks: list[list[int]], cache: str) -> list[Logits]:
    state = new_cache(model, cache, room=sum(map(len, chunks)) + 3)
    results: list[Any] = []
    for chunk in chunks:
        if cache == "positioned":
            logits, state = feed(model, chunk, state, position_ids=positions(model, results, chunk))
        else:
            logits, state = feed(model, chunk, state)
        results.append(logits)
    return results


@operation(roles.Twin.one_pass, calls="model(ids, past_key_values=cache)")
def one_pass(model: PreTrainedModel, tokens: list[int], cache: str) -> Logits:
    return feed(model, tokens, new_cache(model, cache, room=len(tokens) + 3))[0]


def trim(cache: Cache, count: int) -> bool:
    if not getattr(cache, "is_croppable", hasattr(cache, "crop")):
        return False
    try:
        cache.crop(-count)
    except (RuntimeError, ValueError) as error:
        if any(words in str(error) for words in CANNOT_GO_BACK):
            return False
        raise
    return True


@operation(roles.Twin.history, calls="model(ids, past_key_values=cache)")
def history(model: PreTrainedModel, steps: History, cache: str) -> list[Logits]:
    import copy

    room = sum(len(value) for step, value in steps if step == "extend")
    state, others, results = new_cache(model, cache, room), [], []
    for step, value in steps:
        if step == "extend":
            logits, state = feed(model, value, state)
            results.append(logits)
        elif step == "reset":
            if not hasattr(state, "reset"):
                break
            state.reset()
        elif step in ("fork", "switch"):
            others.append(state)
            state = copy.deepcopy(state) if step == "fork" else others.pop(0)
        elif step == "trim" and not trim(state, value):
            break  # refused
    return results


def can_record(_: object) -> bool:
    import transformers

    return hasattr(transformers.Cache, "activate_past_recording")


@operation(
    roles.Twin.rollback, calls="model(ids, past_key_values=cache)", when=can_record, expected=lambda _: True
)
def rollback(model: PreTrainedModel, steps: History) -> list[Logits]:
    """As in assisted decoding: the cache records each pass, and is then cropped, if only by nothing."""
    logits, cache = feed(model, steps[0][1], None)
    if not getattr(cache, "is_croppable", False):
        raise NotImplementedError("cache-rollback")
    results = [logits]
    for (step, value), (following, count) in zip(steps[1:], [*steps[2:], ["", 0]], strict=False):
        if step == "extend":
            cache.activate_past_recording(recurrent_states_to_keep=len(value) - 1)
            logits, cache = feed(model, value, cache)
            results.append(logits)
            cache.crop(-count if following == "trim" else 0)
    return results


@operation(roles.Twin.batch_history, calls="model(ids, past_key_values=cache)")
def batch_history(model: PreTrainedModel, steps: BatchHistory, cache: str) -> list[Logits]:
    import torch

    room = sum(len(value[0]) for step, value in steps if step == "extend")
    state, results = new_cache(model, cache, room, rows=len(steps[0][1])), list[Any]()
    for step, value in steps:
        if step == "extend":
            logits, state = feed_rows(model, value, state)
            results += list(logits)
        elif not hasattr(state, "reorder_cache"):
            raise NotImplementedError("cache-row-methods")
        elif step == "reorder":
            state.reorder_cache(torch.tensor(value, device=model.device))
        elif step == "select":
            state.batch_select_indices(torch.tensor(value, device=model.device))
        elif step == "repeat":
            state.batch_repeat_interleave(value)
        elif not trim(state, value):
            break  # refused
    return results
