"""Failures of earlier nightly runs, stored in a Hypothesis database and tried first the next night.

Inputs are stored, not choices or seeds, so that they outlive changes to the strategies.
"""

import json
from dataclasses import asdict
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from llm_conformance.harness.search.check import Pin


class FailureDatabase:
    def __init__(self, folder: Path, *cell: str) -> None:
        self._database = DirectoryBasedExampleDatabase(folder / ".hypothesis/examples")
        self._key = json.dumps(["llm-conformance", *cell]).encode()

    def recall(self) -> list[Pin]:
        return [Pin(*json.loads(stored).values()) for stored in sorted(self._database.fetch(self._key))]

    def update(self, failing: list[Pin], retried: list[Pin]) -> None:
        """An input is forgotten only once it was judged again, and is not among the failing ones."""
        kept = set(map(_stored, failing))
        for value in kept:
            self._database.save(self._key, value)
        for value in set(map(_stored, retried)) - kept:
            self._database.delete(self._key, value)


def _stored(pin: Pin) -> bytes:
    return json.dumps(asdict(pin)).encode()
