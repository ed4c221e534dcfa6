"""What padding, truncation and offsets should give. Workers and scripts run these."""

from __future__ import annotations

from typing import Any


def pad_one_by_one(
    loaded: Any, batch: dict[str, Any], bare: Any, framed: Any, pad: int, marks_special: bool = False
) -> list[Any]:
    """From each text's own ids. Truncation takes from the text, and leaves the tokens around it."""
    letter, whole = bare(loaded, "a"), (framed if batch["special"] else bare)(loaded, "a")
    start = next(at for at in range(len(whole)) if whole[at : at + len(letter)] == letter)
    before, after = whole[:start], whole[start + len(letter) :]
    rows = [bare(loaded, text) for text in batch["texts"]]
    if "truncate" in batch:
        room = batch["length"] - len(before + after)
        rows = [row[:room] if batch["truncate"] == "right" else row[-room:] for row in rows]
    width = batch.get("length", max(map(len, rows)) + len(before + after))
    width += -width % batch.get("multiple", 1)

    def padded(row: list[int], value: int) -> list[int]:
        filling = [value] * (width - len(row))
        return filling + row if batch["side"] == "left" else row + filling

    results = []
    for row in rows:
        ids = before + row + after
        results.append({"ids": padded(ids, pad), "mask": padded([1] * len(ids), 0)})
        if marks_special:
            results[-1]["special"] = padded([1] * len(before) + [0] * len(row) + [1] * len(after), 1)
    return results


def cut_by_hand(loaded: Any, chat: dict[str, Any], whole: Any, **options: Any) -> dict[str, Any]:
    out = whole(loaded, chat["messages"], **options)
    return {"ids": out["ids"][: chat["limit"]], "mask": out["mask"][: chat["limit"]], "end": out["ids"][-1]}


def is_cut_alike(actual: dict[str, Any], expected: dict[str, Any], closes: bool) -> bool:
    """A format that `closes` may end on the whole chat's last token instead, and leave that untrained."""
    (*ids, last), (*mask, trained) = expected["ids"], expected["mask"]
    ends, flags = ([last, expected["end"]], [trained, 0]) if closes else ([last], [trained])
    return actual["ids"] in [[*ids, id] for id in ends] and actual["mask"] in [[*mask, on] for on in flags]


def spans_fit(actual: list[list[Any]], expected: list[list[Any]]) -> bool:
    """Each expected row has the id, and two spans: a token's may leave out the whitespace at its edges."""
    return len(actual) == len(expected) and all(
        whole[0] <= start <= core[0] and (end is None or core[1] <= end <= whole[1])
        for (_, start, end), (_, whole, core) in ((actual[at], row) for at, row in enumerate(expected))
        if whole[0] < whole[1]  # a dummy space stands nowhere
    )
