"""Checks that several seeds give the same statuses.

    python benchmarks/seeds.py llama32 phi3

Runs the tokenizer properties at default effort. Sweeps do not depend on the seed, so to save time only the
sweep over chats is run.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

from llm_conformance.harness.options import Options
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Sweep
from llm_conformance.suites.shared.text.sweeps import simple_chats

SEEDS = range(5)
PROPERTIES = (
    *("roundtrip.text", "roundtrip.every_id", "roundtrip.stream", "agreement.encode", "agreement.decode"),
    *("agreement.save_load", "special.stable", "special.bos", "chat"),
)


def chat_sweep_only(sweep: Sweep, options: Options) -> list[list[object]]:
    return [list(sweep.members())] if sweep is simple_chats() else []


def main(models: list[str]) -> int:
    statuses = defaultdict(list)
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Sweep, "batches", chat_sweep_only):
        options = Options(models=tuple(models), properties=PROPERTIES, out=Path(out))
        run_caches = {seed: RunCache() for seed in SEEDS}
        with Session(options) as session:
            for cell in plan_cells(options):
                session.close_runtimes_except(cell.runtime, "files")
                for seed in SEEDS:  # in one session, so that each runtime loads each model once
                    session.options, session.run_cache = replace(options, seed=seed), run_caches[seed]
                    result = session.judge(cell)
                    statuses[cell].append(result.status)
                    for finding in result.findings:
                        if finding.status == "fail":
                            print(f"seed {seed}: {cell}: {finding.input!a} gives {finding.actual!a}")
    unstable = {
        cell: seed_statuses for cell, seed_statuses in statuses.items() if len(set(seed_statuses)) > 1
    }
    for cell, seed_statuses in unstable.items():
        print(cell, *seed_statuses)
    print(f"{len(statuses)} cells, {len(unstable)} of which depend on the seed")
    return 1 if unstable else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
