"""What is a finding, what is a refusal, and what is our own fault. Messages are shown as they are.

| In the harness | Means | The cell is |
|---|---|---|
| A `Raised` output | The runtime raised, crashed or hung on an input | `fail`, or `known` |
| `Unsupported` | The model's files or the adapter's declarations rule the check out | `unsupported` |
| `Lacks` | The runtime turned out to lack a capability | `unsupported` if that is declared, or `error` |
| `Missing`, `Unreachable` | The runtime or the model is not here | `missing` |
| `CannotJudge`, `ModelError`, any other exception | The fault is ours, the set-up's or a file's | `error` |

In the worker, `describe` says whose fault an exception is. harness/workers/gaps.py decides what follows.
Workers import this module, so it needs the standard library alone.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from llm_conformance.fixtures.errors import Unsupported

__all__ = [
    "BadAdapter",
    "CannotJudge",
    "DeclaredAbsent",
    "Lacks",
    "Missing",
    "Raised",
    "Unsupported",
    "describe",
]

LONGEST_MESSAGE = 1000
# A server answers with these whatever the input: the address, the key, the quota or a gateway is at fault.
NO_ACCESS = (401, 403, 404, 407, 408, 429, 502, 503, 504)


class Missing(Exception):
    """A runtime is not installed. The message says how to get it."""


class CannotJudge(Exception):
    """A fault that is not the runtime's, and must never become a finding. A worker may raise it too."""


class Lacks(CannotJudge):
    """The runtime was found to lack a capability. The harness looks up whether that is declared."""

    def __init__(self, capability: str, detail: str = "") -> None:
        super().__init__(f"the runtime lacks the capability {capability}")
        self.capability, self.detail = capability, detail


class DeclaredAbsent(Unsupported):
    """The runtime refused something that it is declared to lack. Only the harness raises this."""

    def __init__(self, capability: str, reason: str) -> None:
        super().__init__(reason)
        self.capability = capability


class BadAdapter(CannotJudge):
    """An adapter declares something that roles.py does not have."""


@dataclass(frozen=True)
class Raised:
    """What a call gave instead of a value."""

    type: str  # an exception's class, or one of FATAL
    message: str
    blame: Literal[
        "runtime",
        "unsupported",  # the adapter declined, with NotImplementedError, which a repro script has too
        "adapter",  # our call does not fit this release
        "installation",  # the runtime cannot import what it needs
        "access",  # someone else's server cannot be reached, or will not serve us
    ] = "runtime"
    place: str = field(
        default="", compare=False
    )  # the runtime's function that raised it, such as "core.py: decode"

    FATAL = ("crash", "hang")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def describe(
    error: BaseException, own_code: tuple[str, ...], by_url: bool, redact: Callable[[str], str] = str
) -> Raised:
    """`own_code` has the folders of this project and of the adapter."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = [
        code
        for code in frames
        if code.co_name not in ("__getattr__", "__getattribute__") and "importlib" not in code.co_filename
    ][-1]
    ours = origin.co_filename.startswith(own_code)
    what = type(error).__name__, redact(str(error)).strip()[:LONGEST_MESSAGE]
    if isinstance(error, CannotJudge) or (by_url and _denies_access(error)):
        return Raised(*what, "access")
    if ours and isinstance(error, NotImplementedError):
        return Raised(*what, "unsupported")
    if ours and isinstance(error, (ImportError, AttributeError, NameError, TypeError)):
        return Raised(*what, "adapter")
    place = "" if ours else f"{origin.co_filename.rpartition('/')[2]}: {origin.co_name}"
    return Raised(*what, "installation" if isinstance(error, ImportError) else "runtime", place)


def _denies_access(error: BaseException) -> bool:
    """urllib's errors have a `code`, and those of httpx and requests a `response`."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status in NO_ACCESS
    cause = error.__cause__ or error.__context__
    return isinstance(error, OSError) or (cause is not None and _denies_access(cause))
