"""Plain functions that properties put before and after a runtime's calls. Repro scripts show them."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from typing import Any

Call = Callable[[Any, Any], Any]


def keep(ids: list[int], among: list[int]) -> list[int]:
    return [id for id in ids if id in among]


def keep_between(ids: list[int], among: list[int], words: list[int]) -> list[int]:
    """The words, and those ids `among` the given that stand between the first word and the last."""
    places = [at for at, id in enumerate(ids) if id in words]
    return keep(ids[places[0] : places[-1] + 1], among + words) if places else []


def surround(ids: list[int], before: list[int], after: list[int]) -> list[int]:
    return before + ids + after


def count_leading(ids: list[int], id: int) -> int:
    return next((index for index, other in enumerate(ids) if other != id), len(ids))


def one_by_one(loaded: Any, inputs: list[Any], call: Call) -> list[Any]:
    return [call(loaded, each) for each in inputs]


def fingerprint(value: list[int] | str) -> dict[str, Any]:
    return {"length": len(value), "sha256": hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}


def encode_run(loaded: Any, run: dict[str, Any], encode: Call, decode: Call | None = None) -> Any:
    """The fingerprint of a long text's ids, or with `decode` of the text that they give back."""
    ids = encode(loaded, run["pattern"] * run["times"])
    return fingerprint(decode(loaded, ids) if decode else ids)


def slowdown(loaded: Any, run: dict[str, Any], encode: Call, limit: float, clock: str) -> float:
    """How many times as long 8 times the text takes. A breach counts only if every attempt shows it."""
    now, ratios = getattr(time, clock), [float("inf")]
    while len(ratios) <= 3 and min(ratios) >= limit:
        # Eight short texts, so that both sides last about as long, and a busy machine slows them alike.
        # No text comes twice, which a runtime could answer from a cache.
        lengths = [run["times"] + 8 * len(ratios) + index for index in range(8)]
        started = now()
        for length in lengths:
            encode(loaded, run["pattern"] * length)
        halfway = now()
        encode(loaded, run["pattern"] * sum(lengths))
        ratios.append(8 * (now() - halfway) / (halfway - started))
        if now() - halfway > 5:  # too long to be chance, and further attempts would pass for a hang
            break
    return round(min(ratios), 1)


def masks_within(masked: dict[str, list[int]], edges: list[list[int]]) -> list[list[int]]:
    """For each message, the mask's values from its first id to the token after its last, which ends it."""
    ids, mask = masked["ids"], masked["mask"]
    spans = [(ids.index(first), ids.index(last) + 2) for first, last in edges if first in ids and last in ids]
    return [sorted(set(mask[start:end])) for start, end in spans] if len(ids) == len(mask) else []


def blocks_in(text: str, marks: str) -> str:
    """What stands between the two marks, each time."""
    return "".join(part.partition(marks[1])[0] for part in text.split(marks[0])[1:])
