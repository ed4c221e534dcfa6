"""What the operations of `Twin.stops` share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Ending, Speech


def forced_id(row: Speech, step: int) -> int:
    """The id that a row is to generate at this step."""
    return row["says"][min(step, len(row["says"]) - 1)]


def next_id(rows: list[Speech], seen: list[int]) -> int:
    """The same for the row that holds these ids, which must begin with its whole prompt."""
    [row] = [each for each in rows if each["prompt"][0] == seen[0]]
    return forced_id(row, len(seen) - len(row["prompt"]))


def without_padding(rows: list[list[int]], pad: int) -> list[Ending]:
    """A finished row is padded while others go on. Steps after the last has finished are kept."""
    extra = min(len(row) - _length(row, pad) for row in rows)
    return [{"tokens": row[: _length(row, pad) + extra]} for row in rows]


def _length(row: list[int], pad: int) -> int:
    return max((at for at, id in enumerate(row, start=1) if id != pad), default=0)
