"""Stores the failing inputs of a nightly run in a Hypothesis database, to try them first the next night.

It stores inputs instead of Hypothesis's choices or seeds, so they remain valid when a strategy changes.
"""

import json
from dataclasses import asdict
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from llm_conformance.harness.search.check import StoredInput


class FailureDatabase:
    def __init__(self, folder: Path, *cell: str) -> None:
        self._database = DirectoryBasedExampleDatabase(folder / ".hypothesis/examples")
        self._key = json.dumps(["llm-conformance", *cell]).encode()

    def load_earlier_failing_inputs(self) -> list[StoredInput]:
        return [
            StoredInput(*json.loads(stored).values()) for stored in sorted(self._database.fetch(self._key))
        ]

    def update(self, failing: list[StoredInput], retried: list[StoredInput]) -> None:
        """An input is deleted only after it has been run again and no longer fails."""
        still_failing = set(map(_stored_input_as_json_bytes, failing))
        for value in still_failing:
            self._database.save(self._key, value)
        for value in set(map(_stored_input_as_json_bytes, retried)) - still_failing:
            self._database.delete(self._key, value)


def _stored_input_as_json_bytes(stored_input: StoredInput) -> bytes:
    return json.dumps(asdict(stored_input)).encode()
