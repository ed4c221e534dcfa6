"""What padding, truncation and offsets should give. Workers and scripts run these."""

from __future__ import annotations

from typing import Any


def pad_one_by_one(loaded: Any, batch: dict[str, Any], bare: Any, framed: Any, pad: int) -> list[Any]:
    """From each text's own ids. Truncation takes from the text, and leaves the tokens around it."""
    letter, whole = bare(loaded, "a"), (framed if batch["special"] else bare)(loaded, "a")
    start = next(at for at in range(len(whole)) if whole[at : at + len(letter)] == letter)
    before, after = whole[:start], whole[start + len(letter) :]
    rows = [bare(loaded, text) for text in batch["texts"]]
    if "truncate" in batch:
        room = batch["length"] - len(before + after)
        rows = [row[:room] if batch["truncate"] == "right" else row[-room:] for row in rows]
    rows = [before + row + after for row in rows]
    width = batch.get("length", max(map(len, rows)))
    width += -width % batch.get("multiple", 1)

    def padded(row: list[int], value: int) -> list[int]:
        filling = [value] * (width - len(row))
        return filling + row if batch["side"] == "left" else row + filling

    return [{"ids": padded(row, pad), "mask": padded([1] * len(row), 0)} for row in rows]


def spans_fit(actual: list[list[Any]], expected: list[list[Any]]) -> bool:
    """Each expected row has the id, and two spans: a token's may leave out the whitespace at its edges."""
    return len(actual) == len(expected) and all(
        whole[0] <= start <= core[0] and (end is None or core[1] <= end <= whole[1])
        for (_, start, end), (_, whole, core) in ((actual[at], row) for at, row in enumerate(expected))
        if whole[0] < whole[1]  # a dummy space stands nowhere
    )
