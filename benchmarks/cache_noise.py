"""Measures the numerical noise of each cache class in each runtime, and counts false alarms over many seeds.

python benchmarks/cache_noise.py [--seeds 20] [--runtime NAME]... [MODEL]...
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from llm_conformance.adapters.errors import Missing, Raised, Unsupported
from llm_conformance.adapters.roles import Twin
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session
from llm_conformance.suites.model.controls import PROBE_PROMPT, cache_classes
from llm_conformance.suites.model.histories import prompt_split_cases
from llm_conformance.suites.model.measure import logit_error

RUNTIMES = ["transformers", "mlx-lm", "torchtune", "llama.cpp"]
EXAMPLE_COUNT = 100


def print_noise(session: Session, name: str, runtime: str) -> None:
    model = session.model(name)
    for cache in cache_classes(session.runtime(runtime).open(model, Twin), model):
        try:
            if not cache.offered or isinstance(cache.operation(Twin.cached)([PROBE_PROMPT]), Raised):
                continue
        except Unsupported:
            continue
        source = prompt_split_cases(Effort.DEFAULT, EXAMPLE_COUNT, cache.max_tokens)
        cases = [case for batch in source.input_batches(session.options) for case in batch]
        noise = max(
            max(map(logit_error, cache.operation(Twin.cached)(case), cache.oracle()(case))) for case in cases
        )
        print(f"| {name} | {runtime} | {cache.name} | {noise:.1g} | {cache.tolerance:g} |", flush=True)


def count_statuses(session: Session, name: str, runtime: str, seeds: int) -> Counter[str]:
    statuses: Counter[str] = Counter()
    for seed in range(seeds):
        session.options = Options(seed=seed, no_known=True, out=session.options.out)
        for property in ("cache.prefix", "cache.history"):
            result = session.judge(Cell(name, runtime, property))
            statuses[str(result.status)] += 1
            statuses["cases"] += result.cases
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama32", "phi3"])
    parser.add_argument("--runtime", action="append")
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    print("| Model | Runtime | Cache | Noise | Tolerance |")
    for runtime in options.runtime or RUNTIMES:
        with tempfile.TemporaryDirectory() as out, Session(Options(no_known=True, out=Path(out))) as session:
            for name in options.models:
                try:
                    print_noise(session, name, runtime)
                except (Missing, Unsupported) as reason:
                    print(f"{name} in {runtime}: {reason}")
                    continue
                print(f"{options.seeds} seeds: {dict(count_statuses(session, name, runtime, options.seeds))}")


if __name__ == "__main__":
    main()
