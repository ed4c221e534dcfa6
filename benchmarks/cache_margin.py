"""The margin between noise and the weakest planted bug, measured in transformers.

    python benchmarks/cache_margin.py [--real-weights] [--device cuda] [MODEL]

Noise is the largest error of a healthy cache. Each bug's figure is its smallest error.
"""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from llm_conformance.adapters.transformers.cache import cached
from llm_conformance.adapters.transformers.model import load_model, uncached
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.twins.checkpoint import numpy_twin
from llm_conformance.suites.model.histories import extends, history_of
from llm_conformance.suites.model.measure import error

BUGS = ("position off by 1", "stale token", "non-causal mask", "dropped entry")
TRIALS = 10
HELD, NEW = 11, 9  # the split that even the quick effort tries


def with_bug(model: Any, head: list[int], tail: list[int], bug: str) -> Any:
    """The logits of `tail`, fed onto a cache of `head` with one thing wrong."""
    cache = DynamicCache(config=model.config)
    if bug == "stale token":
        head = [*head[:-1], head[0]]
    with torch.device(model.device):
        model(torch.tensor([head]), cache=cache, use_cache=True)
        positions = torch.arange(HELD, HELD + NEW)[None] + (bug == "position off by 1")
        visible = torch.ones(NEW, HELD + NEW, dtype=torch.bool)
        if bug != "non-causal mask":
            visible = visible.tril(HELD)
        if bug == "dropped entry":
            visible[:, HELD // 2] = False
        output = model(
            torch.tensor([tail]), cache=cache, position_ids=positions, attention_mask=visible[None, None]
        )
    return output.logits[0].float().cpu().numpy()


def trial(model: Any, start: int) -> list[float]:
    head, tail = (chunk for _, chunk in history_of(extends(HELD, NEW), start))
    reference = uncached(model, head + tail)
    healthy = [[head, tail], [head, *([token] for token in tail)]]
    noise = max(error(np.concatenate(cached(model, chunks, "default")), reference) for chunks in healthy)
    return [noise, *(error(with_bug(model, head, tail, bug), reference[HELD:]) for bug in BUGS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="llama32", help="a model of the type llama")
    parser.add_argument("--real-weights", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = resolve(options.model, real_weights=options.real_weights)

    print(f"| Type | Noise | {' | '.join(BUGS)} | Margin |")
    for dtype in ("float32", "float16", "bfloat16"):
        if options.real_weights:
            models = [load_model(str(model.folder.path), options.device, dtype)] * TRIALS
        else:
            folders = [numpy_twin(model, seed).path for seed in range(TRIALS)]
            models = [load_model(str(folder), options.device, dtype) for folder in folders]
        rows = [trial(loaded, start=11 * index) for index, loaded in enumerate(models)]
        noise, bugs = np.max(rows, axis=0)[0], np.min(rows, axis=0)[1:]
        figures = " | ".join(f"{figure:.2g}" for figure in (noise, *bugs))
        print(f"| {dtype} | {figures} | {bugs.min() / noise:.2g} |", flush=True)


if __name__ == "__main__":
    main()
