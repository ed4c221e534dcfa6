"""Reference results for padding, truncation and offsets. These run in workers and in repro scripts.

The names and parameters of the functions that take `loaded` are part of stored pipeline names.
"""

from __future__ import annotations

from typing import Any


def pad_one_by_one(
    loaded: Any, batch: dict[str, Any], bare: Any, framed: Any, pad: int, marks_special: bool = False
) -> list[Any]:
    """Encode each text alone, then truncate and pad it by hand. Truncation keeps BOS and EOS.

    `bare` encodes without special tokens, and `framed` encodes with them.
    """
    letter, encoded = bare(loaded, "a"), (framed if batch["special"] else bare)(loaded, "a")
    start = next(index for index in range(len(encoded)) if encoded[index : index + len(letter)] == letter)
    before, after = encoded[:start], encoded[start + len(letter) :]
    rows = [bare(loaded, text) for text in batch["texts"]]
    if "truncate" in batch:
        room = batch["length"] - len(before + after)
        rows = [row[:room] if batch["truncate"] == "right" else row[-room:] for row in rows]
    width = batch.get("length", max(map(len, rows)) + len(before + after))
    width += -width % batch.get("multiple", 1)

    def padded(row: list[int], value: int) -> list[int]:
        padding = [value] * (width - len(row))
        return padding + row if batch["side"] == "left" else row + padding

    results = []
    for row in rows:
        ids = before + row + after
        results.append({"ids": padded(ids, pad), "mask": padded([1] * len(ids), 0)})
        if marks_special:
            results[-1]["special"] = padded([1] * len(before) + [0] * len(row) + [1] * len(after), 1)
    return results


def cut_by_hand(loaded: Any, chat: dict[str, Any], whole: Any, **options: Any) -> dict[str, Any]:
    """Truncate the result of `whole`, which encodes the complete chat."""
    out = whole(loaded, chat["messages"], **options)
    return {"ids": out["ids"][: chat["limit"]], "mask": out["mask"][: chat["limit"]], "end": out["ids"][-1]}


def truncated_chat_matches(actual: dict[str, Any], expected: dict[str, Any], may_append_end: bool) -> bool:
    """With `may_append_end`, the last id may instead be the chat's end token, masked out of the loss."""
    (*ids, last_id), (*mask, last_flag) = expected["ids"], expected["mask"]
    valid_ids, valid_masks = [[*ids, last_id]], [[*mask, last_flag]]
    if may_append_end:
        valid_ids.append([*ids, expected["end"]])
        valid_masks.append([*mask, 0])
    return actual["ids"] in valid_ids and actual["mask"] in valid_masks


def offsets_match(actual: list[list[Any]], expected: list[list[Any]]) -> bool:
    """Each expected row is [id, full span, span without outer whitespace]. Anything in between is valid."""
    return len(actual) == len(expected) and all(
        full[0] <= start <= stripped[0] and (end is None or stripped[1] <= end <= full[1])
        for (_, start, end), (_, full, stripped) in zip(actual, expected)  # noqa: B905 (Python 3.9)
        if full[0] < full[1]  # a prefix space has no position in the text
    )
