"""Feed tokens through the caches of transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

    from llm_conformance.adapters.values import (
        CacheClass,
        History,
        Logits,
    )

STEPS = ["trim", "fork", "reset"]  # It has no format for saving a cache.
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
        {"name": "default", "steps": STEPS},
        {"name": "static", "steps": STEPS, "offered": static},
        # The default again, with each pass told its positions, as in `generate`.
        {"name": "positioned", "offered": counts_from_zero(model)},
        {"name": "fp8", "steps": ["fork"], "quantized": True, "tolerance": 5e-2, "holds_first": WARM_UP},
    ]


def counts_from_zero(model: PreTrainedModel) -> bool:
    """Whether the model takes position ids, and 0, 1, 2 are what it would assume."""
    import inspect

    import torch

    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    ids, positions = (torch.tensor([row], device=model.device) for row in ([10, 11, 12], [0, 1, 2]))
    try:
        told = model(ids, use_cache=False, position_ids=positions).logits
    except Exception:  # it takes them in another shape, if gaps.toml lists it
        return False
    return bool(torch.equal(told, model(ids, use_cache=False).logits))


def new_cache(model: PreTrainedModel, kind: str, room: int) -> Any:
    import transformers

    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=room)
    if kind == "fp8":
        # The first pass sets the scale and reads unquantized values, so all runs share one.
        return feed(model, WARM_UP, transformers.QuantizedCache("fp8", model.config))[1]
    return None  # The model makes the one that suits its layers.


def feed(model: PreTrainedModel, tokens: list[int], cache: Cache, **inputs: Any) -> Any:
    import inspect

    import torch

    names = inspect.signature(model.forward).parameters
    name = next((n for n in ("cache", "cache_params", "state") if n in names), "past_key_values")
    output = model(torch.tensor([tokens], device=model.device), use_cache=True, **{name: cache}, **inputs)
    if output.get(name) is None:
        raise NotImplementedError("the model returns no cache")
    return output.logits[0].float().cpu().numpy(), output[name]


def positions(model: PreTrainedModel, earlier: list[Any], chunk: list[int]) -> Any:
    import torch

    return torch.arange(len(chunk), device=model.device)[None] + sum(map(len, earlier))


@operation(roles.Twin.cached)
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


@operation(roles.Twin.one_pass)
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


@operation(roles.Twin.history)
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
