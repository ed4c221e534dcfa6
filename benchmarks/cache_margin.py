"""Measures the margin between numerical noise and the weakest injected cache bug, in transformers.

    python benchmarks/cache_margin.py [--real-weights] [--device cuda] [MODEL]

Noise is the largest logit error of a correct cache. Each bug's figure is its smallest error over all trials.
"""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from llm_conformance.adapters.transformers.cache import cached
from llm_conformance.adapters.transformers.model import load_model, uncached
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.twins.checkpoint import numpy_twin
from llm_conformance.suites.model.histories import extend_steps, history_from_plan
from llm_conformance.suites.model.measure import logit_error

INJECTED_BUGS = ("position off by 1", "stale token", "non-causal mask", "dropped entry")
TRIALS = 10
CACHED_LENGTH, NEW_LENGTH = 11, 9  # the split that even the quick effort tries


def logits_with_bug(model: Any, prefix: list[int], new_ids: list[int], bug: str) -> Any:
    """The logits of `new_ids`, fed onto a cache of `prefix` with one bug injected."""
    cache = DynamicCache(config=model.config)
    if bug == "stale token":
        prefix = [*prefix[:-1], prefix[0]]
    with torch.device(model.device):
        model(torch.tensor([prefix]), cache=cache, use_cache=True)
        positions = torch.arange(CACHED_LENGTH, CACHED_LENGTH + NEW_LENGTH)[None]
        if bug == "position off by 1":
            positions += 1
        visible = torch.ones(NEW_LENGTH, CACHED_LENGTH + NEW_LENGTH, dtype=torch.bool)
        if bug != "non-causal mask":
            visible = visible.tril(CACHED_LENGTH)
        if bug == "dropped entry":
            visible[:, CACHED_LENGTH // 2] = False
        output = model(
            torch.tensor([new_ids]), cache=cache, position_ids=positions, attention_mask=visible[None, None]
        )
    return output.logits[0].float().cpu().numpy()


def run_trial(model: Any, start: int) -> list[float]:
    """The noise of a correct cache, followed by the error of each injected bug."""
    prefix, new_ids = (
        chunk for _, chunk in history_from_plan(extend_steps(CACHED_LENGTH, NEW_LENGTH), start)
    )
    reference = uncached(model, prefix + new_ids)
    chunkings = [[prefix, new_ids], [prefix, *([token] for token in new_ids)]]
    noise = max(
        logit_error(np.concatenate(cached(model, chunks, "default")), reference) for chunks in chunkings
    )
    return [
        noise,
        *(
            logit_error(logits_with_bug(model, prefix, new_ids, bug), reference[CACHED_LENGTH:])
            for bug in INJECTED_BUGS
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama32", help="a model whose model_type is llama")
    parser.add_argument("--real-weights", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = resolve_model_argument(options.model, real_weights=options.real_weights)

    print(f"| Type | Noise | {' | '.join(INJECTED_BUGS)} | Margin |")
    for dtype in ("float32", "float16", "bfloat16"):
        if options.real_weights:
            models = [load_model(str(model.folder.path), options.device, dtype)] * TRIALS
        else:
            folders = [numpy_twin(model, seed).path for seed in range(TRIALS)]
            models = [load_model(str(folder), options.device, dtype) for folder in folders]
        rows = [run_trial(loaded, start=11 * index) for index, loaded in enumerate(models)]
        noise, bugs = np.max(rows, axis=0)[0], np.min(rows, axis=0)[1:]
        figures = " | ".join(f"{figure:.2g}" for figure in (noise, *bugs))
        print(f"| {dtype} | {figures} | {bugs.min() / noise:.2g} |", flush=True)


if __name__ == "__main__":
    main()
