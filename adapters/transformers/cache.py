"""Feeds tokens through the cache classes of transformers."""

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

SUPPORTED_STEPS = ["trim", "fork", "reset"]  # transformers has no format for saving a cache.
BATCH_CACHE_OPERATIONS = ["reorder", "select", "repeat", "trim"]  # It cannot merge caches either.
# Parts of the errors with which cache_utils.py refuses to crop a full sliding window or a recurrent state.
CROP_REFUSAL_MESSAGES = ("does not track past states", "beyond the recorded history", "more tokens than its")
FP8_WARM_UP_IDS = list(range(20, 60))


@operation(roles.Twin.caches)
def caches(model: PreTrainedModel, _: None) -> list[CacheClass]:
    """The default cache is dynamic, sliding, chunked or recurrent, depending on the layer."""
    # Models without these flags size their masks by the input, and a static cache is longer than that.
    supports_static = getattr(model, "_can_compile_fullgraph", False) or getattr(
        model, "_supports_static_cache", False
    )
    return [
        {"name": "default", "steps": SUPPORTED_STEPS, "batch_steps": BATCH_CACHE_OPERATIONS},
        # A static cache has a fixed batch size.
        {
            "name": "static",
            "steps": SUPPORTED_STEPS,
            "batch_steps": ["reorder", "trim"],
            "offered": supports_static,
        },
        # The default cache, with explicit position_ids on each forward pass, as in `generate`.
        {"name": "positioned", "offered": takes_zero_based_position_ids(model)},
        {
            "name": "fp8",
            "steps": ["fork"],
            "batch_steps": ["reorder", "select", "repeat"],
            "quantized": True,
            "tolerance": 5e-2,
            "holds_first": FP8_WARM_UP_IDS,
        },
    ]


def takes_zero_based_position_ids(model: PreTrainedModel) -> bool:
    """Whether the model takes position ids, and its default positions are 0, 1, 2 and so on."""
    import torch

    if "position_ids" not in model.forward.__annotations__:
        return False
    ids, positions = (torch.tensor([row], device=model.device) for row in ([10, 11, 12], [0, 1, 2]))
    try:
        logits_with_positions = model(ids, use_cache=False, position_ids=positions).logits
    except Exception:  # it expects another shape; gaps.toml must list such models
        return False
    return bool(torch.equal(logits_with_positions, model(ids, use_cache=False).logits))


def make_cache_of_kind(model: PreTrainedModel, kind: str, max_length: int, rows: int = 1) -> Any:
    import transformers

    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=max_length)
    if kind == "fp8":
        # The first pass sets the scale and reads unquantized values, so every run starts with the same one.
        return forward_batch(
            model, [FP8_WARM_UP_IDS] * rows, transformers.QuantizedCache("fp8", model.config)
        )[1]
    return None  # The model creates the cache that suits its layers.


def cache_argument_of(model: PreTrainedModel) -> str:
    parameters = model.forward.__annotations__
    return next(
        (name for name in ("cache", "cache_params", "state") if name in parameters), "past_key_values"
    )


def forward_batch(model: PreTrainedModel, rows: list[list[int]], cache: Cache, **inputs: Any) -> Any:
    import torch

    cache_argument = cache_argument_of(model)
    output = model(
        torch.tensor(rows, device=model.device), use_cache=True, **{cache_argument: cache}, **inputs
    )
    if output.get(cache_argument) is None:
        raise NotImplementedError("cache-output")
    return output.logits.float().cpu().numpy(), output[cache_argument]


def forward(model: PreTrainedModel, tokens: list[int], cache: Cache, **inputs: Any) -> Any:
    logits, cache = forward_batch(model, [tokens], cache, **inputs)
    return logits[0], cache


def position_ids_after(model: PreTrainedModel, earlier_chunks: list[Any], chunk: list[int]) -> Any:
    import torch

    return torch.arange(len(chunk), device=model.device)[None] + sum(map(len, earlier_chunks))


@operation(roles.Twin.cached, calls="model(ids, past_key_values=cache)")
def cached(model: PreTrainedModel, chunks: list[list[int]], cache: str) -> list[Logits]:
    kv_cache = make_cache_of_kind(model, cache, max_length=sum(map(len, chunks)) + 3)
    results: list[Any] = []
    for chunk in chunks:
        if cache == "positioned":
            logits, kv_cache = forward(
                model, chunk, kv_cache, position_ids=position_ids_after(model, results, chunk)
            )
        else:
            logits, kv_cache = forward(model, chunk, kv_cache)
        results.append(logits)
    return results


@operation(roles.Twin.one_pass, calls="model(ids, past_key_values=cache)")
def one_pass(model: PreTrainedModel, tokens: list[int], cache: str) -> Logits:
    return forward(model, tokens, make_cache_of_kind(model, cache, max_length=len(tokens) + 3))[0]


def try_crop(cache: Cache, count: int) -> bool:
    """Remove the last `count` tokens from the cache. Returns False if the cache does not support that."""
    if not getattr(cache, "is_croppable", hasattr(cache, "crop")):
        return False
    try:
        cache.crop(-count)
    except (RuntimeError, ValueError) as error:
        if any(message in str(error) for message in CROP_REFUSAL_MESSAGES):
            return False
        raise
    return True


@operation(roles.Twin.history, calls="model(ids, past_key_values=cache)")
def history(model: PreTrainedModel, steps: History, cache: str) -> list[Logits]:
    import copy

    max_length = sum(len(value) for step, value in steps if step == "extend")
    kv_cache, forks, results = make_cache_of_kind(model, cache, max_length), [], []
    for step, value in steps:
        if step == "extend":
            logits, kv_cache = forward(model, value, kv_cache)
            results.append(logits)
        elif step == "reset":
            if not hasattr(kv_cache, "reset"):
                break
            kv_cache.reset()
        elif step in ("fork", "switch"):
            forks.append(kv_cache)
            kv_cache = copy.deepcopy(kv_cache) if step == "fork" else forks.pop(0)
        elif step == "trim" and not try_crop(kv_cache, value):
            break  # the cache cannot be cropped
    return results


def supports_past_recording(_: object) -> bool:
    import transformers

    return hasattr(transformers.Cache, "activate_past_recording")


@operation(
    roles.Twin.rollback,
    calls="model(ids, past_key_values=cache)",
    when=supports_past_recording,
    expected=lambda _: True,
)
def rollback(model: PreTrainedModel, steps: History) -> list[Logits]:
    """As in assisted decoding: the cache records each forward pass and is then cropped, even by 0 tokens."""
    logits, cache = forward(model, steps[0][1], None)
    if not getattr(cache, "is_croppable", False):
        raise NotImplementedError("cache-rollback")
    results = [logits]
    for (step, value), (next_step, count) in zip(steps[1:], [*steps[2:], ["", 0]], strict=False):
        if step == "extend":
            cache.activate_past_recording(recurrent_states_to_keep=len(value) - 1)
            logits, cache = forward(model, value, cache)
            results.append(logits)
            cache.crop(-count if next_step == "trim" else 0)
    return results


@operation(roles.Twin.batch_history, calls="model(ids, past_key_values=cache)")
def batch_history(model: PreTrainedModel, steps: BatchHistory, cache: str) -> list[Logits]:
    import torch

    max_length = sum(len(value[0]) for step, value in steps if step == "extend")
    kv_cache, results = make_cache_of_kind(model, cache, max_length, rows=len(steps[0][1])), list[Any]()
    for step, value in steps:
        if step == "extend":
            logits, kv_cache = forward_batch(model, value, kv_cache)
            results += list(logits)
        elif not hasattr(kv_cache, "reorder_cache"):
            raise NotImplementedError("cache-row-methods")
        elif step == "reorder":
            kv_cache.reorder_cache(torch.tensor(value, device=model.device))
        elif step == "select":
            kv_cache.batch_select_indices(torch.tensor(value, device=model.device))
        elif step == "repeat":
            kv_cache.batch_repeat_interleave(value)
        elif not try_crop(kv_cache, value):
            break  # the cache cannot be cropped
    return results
