"""Prints the logit errors that each ledger entry matches, for setting its `max_error` and `pinned_error`.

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
from llm_conformance.harness.rules import select_property_ids
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.run.session import Session

NUMERICAL_PROPERTIES = ["cache", "generate", "pad.batch", "agreement.logits"]


def print_matched_errors(session: Session, cell: Cell) -> None:
    errors_by_entry: dict[Entry, list[float]] = defaultdict(list)
    pinned_errors: dict[Entry, float] = {}
    matches = Entry.matches

    def match_and_record(entry: Entry, failure: Failure) -> bool:
        if matched := matches(entry, failure):
            errors_by_entry[entry].append(failure.size)
            if failure.input == entry.input:
                pinned_errors.setdefault(entry, failure.size)
        return matched

    with mock.patch.object(Entry, "matches", match_and_record):
        result = session.judge(cell, bundles=False)
    print(
        f"{cell.model} {cell.property}: {result.status} in {result.seconds:.1f} s. {result.reason}",
        flush=True,
    )
    for finding in result.findings:
        if not finding.known:
            print(f"    {finding.status}: {finding.summary}")
    for entry, errors in errors_by_entry.items():
        if max(errors):
            print(
                f"    {entry.id} ({entry.property}): largest error {max(errors):g}, "
                f"error on its stored input {pinned_errors.get(entry)}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runtime", required=True)
    parser.add_argument("--property", action="append")
    parser.add_argument("--effort", type=Effort, default=Effort.DEFAULT)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as out,
        Session(Options(effort=arguments.effort, out=Path(out))) as session,
    ):
        for model in arguments.models:
            for property in select_property_ids(arguments.property or NUMERICAL_PROPERTIES):
                print_matched_errors(session, Cell(model, arguments.runtime, property))


if __name__ == "__main__":
    main()
