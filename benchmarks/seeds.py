"""Checks that several seeds give the same statuses.

    python benchmarks/seeds.py llama32 [--runtime NAME]... [--property ID]... [--effort quick] [--seeds N...]

Sweeps do not depend on the seed, so to save time only the sweep over chats is run.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.harness.search.sources import Sweep
from llm_conformance.reports.results import Status
from llm_conformance.suites.shared.text.sweeps import simple_chats


def chat_sweep_only(sweep: Sweep, options: Options) -> list[list[object]]:
    return [list(sweep.members())] if sweep is simple_chats() else []


def status_of(session: Session, cell: Cell) -> Status:
    """Also prints each new fault, and the reason for an error."""
    result, label = session.judge(cell, bundles=False), f"seed {session.options.seed}: {cell}"
    if result.status is Status.ERROR:
        print(f"{label}: {result.reason}", flush=True)
    for finding in result.findings:
        if finding.status is Status.FAIL:
            shown = json.dumps([finding.claim, finding.ways, finding.input, finding.expected, finding.actual])
            print(f"{label}: {shown}", flush=True)
    return result.status


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runtime", action="append", default=[])
    parser.add_argument("--property", action="append", default=[])
    parser.add_argument("--effort", type=Effort, default=Effort.DEFAULT)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    selection = map(tuple, (arguments.models, arguments.runtime, arguments.property))
    run_caches, judged, unstable = {seed: RunCache() for seed in arguments.seeds}, 0, 0
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Sweep, "input_batches", chat_sweep_only):
        options = Options(*selection, effort=arguments.effort, out=Path(out))
        with Session(options) as session:  # one for all seeds, so that each runtime loads each model once
            for cell in plan_cells(options):
                session.close_runtimes_except(cell.runtime, "files")
                statuses = []
                for seed, run_cache in run_caches.items():
                    session.options, session.run_cache = replace(options, seed=seed), run_cache
                    statuses.append(status_of(session, cell))
                judged += any(status.judged for status in statuses)
                if len(set(statuses)) > 1:
                    unstable += 1
                    print(cell, *statuses, flush=True)
    print(f"{judged} cells were judged, and {unstable} depend on the seed.")
    return 1 if unstable else 0


if __name__ == "__main__":
    sys.exit(main())
