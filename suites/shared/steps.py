"""Functions that properties run before or after a runtime's calls. Repro scripts include their source.

The names and parameters of the functions that take `loaded` are part of stored pipeline names.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from typing import Any

RuntimeOperation = Callable[[Any, Any], Any]


def keep_only_ids(ids: list[int], among: list[int]) -> list[int]:
    return [id for id in ids if id in among]


def without_ids_in_ranges(ids: list[int], ranges: list[list[int]]) -> list[int]:
    return [id for id in ids if not any(first <= id <= last for first, last in ranges)]


def keep_ids_between_marker_words(ids: list[int], among: list[int], words: list[int]) -> list[int]:
    """From the first of `words` to the last, keep only `words` and the ids in `among`."""
    positions = [index for index, id in enumerate(ids) if id in words]
    return keep_only_ids(ids[positions[0] : positions[-1] + 1], among + words) if positions else []


def without_spaces_before(text: str, marks: str) -> str:
    for mark in marks:
        text = text.replace(f" {mark}", mark)
    return text


def add_bos_eos(ids: list[int], before: list[int], after: list[int]) -> list[int]:
    return before + ids + after


def count_leading_token(ids: list[int], id: int) -> int:
    return next((index for index, other in enumerate(ids) if other != id), len(ids))


def one_by_one(loaded: Any, inputs: list[Any], call: RuntimeOperation) -> list[Any]:
    """Calls a single-input operation on each input, as the reference for a batch call."""
    return [call(loaded, input) for input in inputs]


def length_and_hash(value: list[int] | str) -> dict[str, Any]:
    return {"length": len(value), "sha256": hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}


def encode_run(
    loaded: Any, run: dict[str, Any], encode: RuntimeOperation, decode: RuntimeOperation | None = None
) -> Any:
    """The fingerprint of a repeated pattern's ids or, with `decode`, of the text that they decode to."""
    ids = encode(loaded, run["pattern"] * run["times"])
    return length_and_hash(decode(loaded, ids) if decode else ids)


def slowdown(loaded: Any, run: dict[str, Any], encode: RuntimeOperation, limit: float, clock: str) -> float:
    """How many times longer it takes to encode 8 times as much text.

    Returns the best of up to three attempts, so that timing noise does not exceed `limit`.
    """
    now, ratios = getattr(time, clock), [float("inf")]
    while len(ratios) <= 3 and min(ratios) >= limit:
        # By the wall clock, time eight short texts, so that a busy machine slows both sides equally.
        # No text is repeated, because a runtime could cache it.
        lengths = [run["times"] + 8 * len(ratios) + index for index in range(8)]
        timed = lengths[:2] if clock == "process_time" else lengths
        started = now()
        for length in timed:
            encode(loaded, run["pattern"] * length)
        halfway = now()
        encode(loaded, run["pattern"] * sum(lengths))
        ratios.append(len(timed) * (now() - halfway) / (halfway - started))
        if now() - halfway > 5:  # too slow to be noise, and more attempts would look like a hang
            break
    return round(min(ratios), 1)


def mask_values_per_message(masked: dict[str, list[int]], edges: list[list[int]]) -> list[list[int]]:
    """For each message, the distinct mask values from its first id through its end-of-turn token.

    The first message also includes all that precedes it, such as BOS.
    """
    ids, mask = masked["ids"], masked["mask"]
    spans = [(ids.index(first), ids.index(last) + 2) for first, last in edges if first in ids and last in ids]
    spans[:1] = [(0, end) for _, end in spans[:1]]
    return [sorted(set(mask[start:end])) for start, end in spans] if len(ids) == len(mask) else []


def text_and_marker_count(masked: dict[str, list[int]], added: list[list[int]], size: int) -> dict[str, Any]:
    """The ordinary ids with their mask values, and the number of others. `added` has ranges of ids."""
    text = [
        [id, flag]
        for id, flag in zip(masked["ids"], masked["mask"])  # noqa: B905 (Python 3.9)
        if id < size and without_ids_in_ranges([id], added)
    ]
    return {"text": text, "markers": len(masked["ids"]) - len(text)}


def text_between_delimiters(text: str, marks: str) -> str:
    """All text between the opening mark `marks[0]` and the closing mark `marks[1]`, joined."""
    return "".join(part.partition(marks[1])[0] for part in text.split(marks[0])[1:])
