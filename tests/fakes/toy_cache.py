"""A two-layer numpy decoder with a KV cache. ARCH in `tiny:ARCH` lists the bugs to inject, joined by "+"."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Load, operation, provides

HIDDEN_SIZE, VOCAB_SIZE, LAYERS = 32, 128, 2


def identify(program):
    return "1.0", ""


GAPS = Path(__file__).with_name("toy_cache_gaps.toml")
ADAPTER = Adapter("toy-cache", "", requirements=("numpy",), identify=identify, gaps=GAPS)


@provides(roles.Twin)
def twin(model, context, seed=0, scale=1, dtype=None, select_all=False):
    arguments = {"seed": seed, "scale": scale, "dtype": dtype or context.dtype, "select_all": select_all}
    return Load(load, {"flaws": model.architecture.split("+"), **arguments}, memoize=True)


def load(flaws, seed, scale, dtype, select_all):
    normal = np.random.default_rng(seed).standard_normal
    return SimpleNamespace(
        flaws=flaws,
        seed=seed,
        scale=scale,
        select_all=select_all,
        noise={"float32": 0, "float16": 2e-3, "bfloat16": 5e-2}[dtype],
        embedding=normal((VOCAB_SIZE, HIDDEN_SIZE)),
        layers=normal((LAYERS, 3, HIDDEN_SIZE, HIDDEN_SIZE)) / HIDDEN_SIZE**0.5,
    )


def empty_cache():
    return SimpleNamespace(entries=[np.zeros((0, 2, HIDDEN_SIZE))] * LAYERS, position=0)


def apply_rope(x, positions):
    angles = positions[:, None] * 100.0 ** -np.linspace(0, 1, HIDDEN_SIZE // 2)
    rotated = (x[:, ::2] + 1j * x[:, 1::2]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=1)


def attention_mask(model, past, count, with_cache):
    flaws = model.flaws
    queries, keys = np.arange(past, past + count)[:, None], np.arange(past + count)
    mask = keys <= queries
    if (
        "bidirectional" in flaws
        or ("bidirectional_when_narrow" in flaws and model.scale == 1)
        or ("non_causal_mask" in flaws and past)
    ):
        mask[:] = True
    if "ignores_prefix" in flaws or ("ignores_prefix_when_narrow" in flaws and model.scale == 1):
        mask = keys == queries
    if "window" in flaws:
        mask &= queries - keys < 8
    if "window_only_in_cache" in flaws:
        mask &= keys > past - 8
    # Either a bug in the selection of keys, or a tie between keys that occurs for only one seed.
    wrong_key_selection = not model.select_all and (
        "wrong_key_selection" in flaws or ("tie" in flaws and model.seed == 0)
    )
    if past and (
        "dropped_entry" in flaws or wrong_key_selection or ("wrong_for_one_seed" in flaws and model.seed == 0)
    ):
        mask[:, past // 2] = False
    if past >= 256 and "entry_lost_on_growth" in flaws:
        mask[:, 255] = False
    if "cached_pass_differs" in flaws and with_cache:
        mask &= queries - keys < 2
    return mask


def forward(model, tokens, cache, with_cache=True):
    flaws, past = model.flaws, len(cache.entries[0])
    if past and ("crash" in flaws or ("crash_when_narrow" in flaws and model.scale == 1)):
        np.zeros(2) + np.zeros(3)
    positions = cache.position + np.arange(len(tokens))
    if past and "position_off_by_one" in flaws:
        positions += 1
    mask = attention_mask(model, past, len(tokens), with_cache)
    x = model.embedding[tokens]
    for layer, weights in enumerate(model.layers):
        query, key, value = x / x.std(axis=1, keepdims=True) @ weights
        entries = np.concatenate(
            [cache.entries[layer], np.stack([apply_rope(key, positions), value], axis=1)]
        )
        scores = np.exp(apply_rope(query, positions) @ entries[:, 0].T / HIDDEN_SIZE**0.5) * mask
        x = x + scores / scores.sum(axis=1, keepdims=True) @ entries[:, 1]
        if "stale_token" in flaws and past:
            entries[-1, 1] = entries[past - 1, 1]
        cache.entries[layer] = entries
    cache.position += len(tokens)
    logits = x @ model.embedding.T
    if "huge_logits" in flaws and past and len(tokens) > 2:
        logits *= 100
    if "nan" in flaws and past:
        logits[0, 0] = np.nan
    logits += model.noise * logits.std() * np.random.default_rng(past).standard_normal(logits.shape)
    return logits[-1:] if "last_row_only" in flaws else logits


@operation(roles.Twin.caches)
def caches(model, _):
    default = {"name": "default", "steps": ["trim", "reset", "fork", "save", "load"]}
    default["batch_steps"] = ["merge", "select", "reorder", "repeat", "extract", "trim"]
    if "quantizes" in model.flaws:
        return [default, {"name": "small", "quantized": True}]
    return [default]


@operation(roles.Twin.uncached)
def uncached(model, tokens):
    if "needs_a_cache" in model.flaws:
        raise ValueError("no cache")
    return forward(model, tokens, empty_cache(), with_cache=False)


@operation(roles.Twin.one_pass)
def one_pass(model, tokens, cache):
    return cached(model, [tokens], cache)[0]


@operation(roles.Twin.cached)
def cached(model, chunks, cache):
    state = empty_cache()
    if cache == "small" and "quantizing_raises" in model.flaws:
        raise ValueError("shapes differ")
    sign = -1 if cache == "small" and "quantizing_garbles" in model.flaws else 1
    passes = [sign * forward(model, chunk, state) for chunk in chunks]
    return passes[:1] if "returns_one_pass" in model.flaws else passes


@operation(roles.Twin.history)
def history(model, steps, cache):
    flaws, state, forks, results = model.flaws, empty_cache(), [], []
    for step, value in steps:
        if step == "extend":
            results.append(forward(model, value, state))
        elif step == "trim":
            if "refuses_trim" in flaws or ("refuses_trim_past_window" in flaws and state.position > 8):
                break
            state.entries[:] = [entries[:-value] for entries in state.entries]
            state.position -= 0 if "trim_keeps_position" in flaws else value
        elif step == "reset":
            state = state if "reset_keeps_entries" in flaws else empty_cache()
        elif step == "save":
            saved = copy.deepcopy(state)
        elif step == "load":
            state = copy.deepcopy(saved)
            if "load_forgets_position" in flaws:
                state.position = 0
        elif step == "fork":
            if "stops_at_fork" in flaws:
                break
            forks.append(state)
            state = copy.copy(state) if "fork_shares_entries" in flaws else copy.deepcopy(state)
        else:
            forks.append(state)
            state = forks.pop(0)
    return results


@operation(roles.Twin.rollback, when=lambda model: "supports_rollback" in model.flaws)
def rollback(model, steps):
    state, results = empty_cache(), []
    for step, value in steps:
        if step == "extend":
            results.append(forward(model, value, state))
        else:
            is_short = "short_rollback_past_window" in model.flaws and state.position > 8
            count = value - 1 if is_short else value
            state.entries[:] = [entries[: len(entries) - count] for entries in state.entries]
            state.position -= count
    return results


@operation(roles.Twin.batch_history)
def batch_history(model, steps, cache):
    flaws, rows, results = model.flaws, [], []
    for step, value in steps:
        if step == "extend":
            rows = rows or [empty_cache() for _ in value]
            results += [forward(model, tokens, row) for tokens, row in zip(value, rows, strict=True)]
        elif step == "merge":
            for chunks in value:
                rows.append(empty_cache())
                for chunk in chunks:
                    forward(model, chunk, rows[-1])
            if "merge_shares_position" in flaws:
                for row in rows:
                    row.position = max(other.position for other in rows)
        elif step == "extract":
            row = rows[value[0]] if "extract_does_not_copy" in flaws else copy.deepcopy(rows[value[0]])
            results += [] if "extract_returns_nothing" in flaws else [forward(model, value[1], row)]
        elif step == "trim":
            if "refuses_trim_past_window" in flaws and any(row.position > 8 for row in rows):
                break
            for row in rows:
                row.entries = [entries[:-value] for entries in row.entries]
                row.position -= value
        elif step == "repeat":
            order = [*range(len(rows))] * value
            rows = [
                copy.deepcopy(rows[index]) for index in (order if "repeat_tiles" in flaws else sorted(order))
            ]
        else:
            order = range(len(value)) if f"{step}_is_ignored" in flaws else value
            rows = [copy.deepcopy(rows[index]) for index in order]
    return results
