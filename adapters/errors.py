"""What is a finding, what is a refusal, and what is our own fault. Messages are shown as they are.

| In the harness | Means | The cell is |
|---|---|---|
| A `Raised` output | The runtime raised, crashed or hung on an input | `fail`, or `known` |
| `Unsupported` | A lack or a refusal that was known before the call | `unsupported` |
| `Missing`, `Unreachable` | The runtime or the model is not here | `missing` |
| `CannotJudge`, `ModelError`, any other exception | The fault is ours, the set-up's or a file's | `error` |

In the worker, `describe` says whose fault an exception is. `Release` then decides what follows from that.
Workers import this module, so it needs the standard library alone.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NoReturn

from llm_conformance.fixtures.errors import Unsupported

__all__ = ["BadAdapter", "CannotJudge", "Missing", "Raised", "Release", "Unsupported", "describe"]

LONGEST_MESSAGE = 1000
# A server answers with these whatever the input: the address, the key or the quota is wrong.
NO_ACCESS = (401, 403, 404, 407, 429)


class Missing(Exception):
    """A runtime is not installed. The message says how to get it."""


class CannotJudge(Exception):
    """A fault that is not the runtime's, and must never become a finding. A worker may raise it too."""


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


@dataclass(frozen=True)
class Release:
    """A runtime as it is installed, with the model at hand."""

    name: str  # with its version or its address
    old: bool  # it comes before the tested release
    lists_gaps: bool  # its adapter lists all that the tested release refuses or lacks
    gap: Callable[[str], str | None]  # why an exception or a failed control is no news, if it is not

    def raise_unless_finding(self, raised: Raised) -> None:
        """Raises Unsupported on a refusal that is known, and CannotJudge on a fault that is not a call's."""
        if raised.blame == "access":
            raise CannotJudge(f"{self.name} cannot be judged: {raised}")
        if raised.blame == "unsupported":
            self.decline(raised.message)
        self.raise_if_listed(str(raised))
        if raised.blame == "installation":
            raise CannotJudge(f"{self.name} cannot import what it needs: {raised}")
        if raised.blame == "adapter" and self.old:
            raise Unsupported(f"{self.name} lacks this API ({raised})")
        if raised.blame == "adapter":
            raise CannotJudge(f"The adapter does not fit {self.name}: {raised}")

    def raise_if_listed(self, what: str) -> None:
        """Raises Unsupported if this exception, or this failed control, is a gap of the tested release."""
        if reason := self.gap(what):
            raise Unsupported(reason)

    def decline(self, what: str) -> NoReturn:
        """The adapter finds that the runtime cannot do something. That is red if the tested release can."""
        self.raise_if_listed(what)
        if not self.lists_gaps or self.old:
            raise Unsupported(what)
        raise CannotJudge(f"In {self.name}, {what}. That is no known gap of the tested release.")
