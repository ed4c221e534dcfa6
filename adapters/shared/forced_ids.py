"""Helpers for the operations of `Twin.stops`, which force each row to generate given ids."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Ending, ForcedRow


def forced_id_at_step(row: ForcedRow, step: int) -> int:
    """The next id in `row["says"]`. The last one repeats forever."""
    return row["says"][min(step, len(row["says"]) - 1)]


def next_forced_id(rows: list[ForcedRow], input_ids: list[int]) -> int:
    """The id to force after `input_ids`, which must start with the whole prompt of one of the rows."""
    [row] = [candidate for candidate in rows if candidate["prompt"][0] == input_ids[0]]
    return forced_id_at_step(row, len(input_ids) - len(row["prompt"]))


def strip_padding(rows: list[list[int]], pad: int) -> list[Ending]:
    """Remove the padding that finished rows get while other rows continue.

    Steps taken after every row had finished are kept, since they show that generation ran too long.
    """
    extra_steps = min(len(row) - _unpadded_length(row, pad) for row in rows)
    return [{"tokens": row[: _unpadded_length(row, pad) + extra_steps]} for row in rows]


def _unpadded_length(row: list[int], pad: int) -> int:
    return max((position for position, id in enumerate(row, start=1) if id != pad), default=0)
