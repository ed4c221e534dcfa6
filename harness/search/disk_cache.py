"""Caches generated inputs and the oracle's outputs on disk, for other processes and later runs.

A file's name is a hash of everything that determines its content, so a file is never stale.
"""

import contextlib
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, ParamSpec, TypeVar, cast

from llm_conformance.fixtures.assets import cache_folder, package_source_hash
from llm_conformance.harness import PACKAGES_IMPORTED_BY_WORKERS
from llm_conformance.harness.options import Effort
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.reports.formats import write_atomically

Parameters = ParamSpec("Parameters")
ReturnValue = TypeVar("ReturnValue")

_DISK_CACHE_KEY_BY_OBJECT: dict[Any, Any] = {}


def memoize_with_disk_cache_key(
    function: Callable[Parameters, ReturnValue],
) -> Callable[Parameters, ReturnValue]:
    """Like `functools.cache`, but also gives the result a key that is the same in every run.

    The key is the function's name and arguments, which must be JSON values or objects with a `digest`.
    `disk_cached` uses it to store work that depends on the result, or on a member of a resulting tuple.
    """

    @functools.cache
    def call_and_register(*arguments: Any, **keywords: Any) -> ReturnValue:
        value = function(*arguments, **keywords)
        identifiers = [getattr(argument, "digest", argument) for argument in (*arguments, *keywords.values())]
        for index, member in enumerate(value if isinstance(value, tuple) else [value]):
            _DISK_CACHE_KEY_BY_OBJECT[member] = [function.__name__, identifiers, list(keywords), index]
        return value

    return cast(Callable[Parameters, ReturnValue], functools.wraps(function)(call_and_register))


def disk_cached(effort: Effort, owner: Any, details: Any, compute: Callable[[], list[Any]]) -> list[Any]:
    """Returns `compute()`, which must depend only on `owner` and `details`.

    The result is cached on disk if `owner` was returned by a `memoize_with_disk_cache_key` function.
    """
    if owner not in _DISK_CACHE_KEY_BY_OBJECT or effort is Effort.NIGHTLY:  # nightly seeds are never reused
        return compute()
    key = hashlib.sha256(
        json.dumps(
            [_source_hashes_and_library_versions(), _DISK_CACHE_KEY_BY_OBJECT[owner], details]
        ).encode()
    ).hexdigest()
    file = cache_folder() / "inputs" / f"{key[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return [
            record[0] if len(record) == 1 else NotJudged(*record) for record in json.loads(file.read_bytes())
        ]
    values = compute()
    records = [[value.reason, value.text] if isinstance(value, NotJudged) else [value] for value in values]
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        write_atomically(file, json.dumps(records, separators=(",", ":")).encode())
    return values


@functools.cache
def _source_hashes_and_library_versions() -> list[str]:
    return [
        *map(package_source_hash, PACKAGES_IMPORTED_BY_WORKERS),
        sys.version,
        *map(version, ("hypothesis", "tokenizers", "sentencepiece", "tiktoken", "mistral-common")),
    ]
