"""The errors that each ledger entry takes, from which its `max_error` and `pinned_error` are set.

python benchmarks/ledger_sizes.py --runtime NAME [--effort quick] [--property ID]... MODEL...
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

from llm_conformance.harness.claim import Failure
from llm_conformance.harness.ledger import Entry
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.rules import select
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session

NUMERICAL = ["cache", "generate", "pad.batch", "agreement.logits"]


def measure(session: Session, cell: Cell) -> None:
    sizes: dict[Entry, list[float]] = defaultdict(list)
    pinned: dict[Entry, float] = {}
    matches = Entry.matches

    def recording(entry: Entry, failure: Failure) -> bool:
        if matched := matches(entry, failure):
            sizes[entry].append(failure.size)
            if failure.input == entry.input:
                pinned.setdefault(entry, failure.size)
        return matched

    with mock.patch.object(Entry, "matches", recording):
        result = session.judge(cell, bundles=False)
    print(
        f"{cell.model} {cell.property}: {result.status} in {result.seconds:.1f} s. {result.reason}",
        flush=True,
    )
    for finding in result.findings:
        if not finding.known:
            print(f"    {finding.status}: {finding.summary}")
    for entry in [each for each in sizes if max(sizes[each])]:
        print(f"    {entry.id} ({entry.property}): largest {max(sizes[entry]):g}, pinned {pinned.get(entry)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runtime", required=True)
    parser.add_argument("--property", action="append")
    parser.add_argument("--effort", type=Effort, default=Effort.DEFAULT)
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as out,
        Session(Options(effort=given.effort, out=Path(out))) as session,
    ):
        for model in given.models:
            for property in select(given.property or NUMERICAL):
                measure(session, Cell(model, given.runtime, property))


if __name__ == "__main__":
    main()
