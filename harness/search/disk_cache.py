"""Caches drawn inputs and the oracle's answers in the cache folder, for other processes and later runs.

A file's name is a hash of all that decides its content, so none is ever stale.
"""

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar, cast

from llm_conformance.fixtures.assets import cache_folder, source_digest
from llm_conformance.harness import PACKAGES
from llm_conformance.harness.options import Effort
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.reports.formats import write_atomically

P = ParamSpec("P")
T = TypeVar("T")

_NAMES: dict[Any, Any] = {}


def named(function: Callable[P, T]) -> Callable[P, T]:
    """`functools.cache`, for a function of plain values and of objects that have a `digest`.

    What it returns is known by that call in every run, which lets `disk_cached` store work done with it.
    """

    @functools.cache
    def naming(*arguments: Any, **keywords: Any) -> T:
        value = function(*arguments, **keywords)
        given = [getattr(each, "digest", each) for each in (*arguments, *keywords.values())]
        _NAMES[value] = [function.__name__, given, list(keywords)]
        return value

    return cast(Callable[P, T], functools.wraps(function)(naming))


def disk_cached(effort: Effort, owner: Any, details: Any, compute: Callable[[], list[Any]]) -> list[Any]:
    """`compute()`, which depends only on `owner` and `details`. It is stored if `owner` is `named`."""
    if owner not in _NAMES or effort is Effort.NIGHTLY:  # whose seed does not come again
        return compute()
    key = hashlib.sha256(json.dumps([_code(), _NAMES[owner], details]).encode()).hexdigest()
    file = cache_folder() / "inputs" / f"{key[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return [box[0] if len(box) == 1 else NotJudged(*box) for box in json.loads(file.read_bytes())]
    values = compute()
    boxed = [[value.reason, value.text] if isinstance(value, NotJudged) else [value] for value in values]
    with contextlib.suppress(OSError):  # a cache that is full or read-only then costs only time
        write_atomically(file, json.dumps(boxed, separators=(",", ":")).encode())
    return values


@functools.cache
def _code() -> list[str]:
    return [
        *map(source_digest, PACKAGES),
        sys.version,
        *map(version, ("hypothesis", "tokenizers", "sentencepiece", "tiktoken", "mistral-common")),
    ]
