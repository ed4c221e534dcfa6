"""Exceptions that separate a runtime's bug from a refusal, and from a problem on our side.

| In the harness | Meaning | Cell status |
|---|---|---|
| A `Raised` output | The runtime raised, crashed or hung on an input | `fail`, or `known` |
| `Unsupported` | The model's files or the adapter's declarations rule the check out | `unsupported` |
| `Lacks` | The runtime turned out to lack a capability | `unsupported` if declared, otherwise `error` |
| `Missing`, `Unreachable` | The runtime or the model is not available | `missing` |
| `CannotJudge`, `ModelError`, any other exception | A problem in our code, the setup or a file | `error` |

Their messages are shown to users unchanged. In the worker, `describe_exception` assigns the blame for an
exception, and harness/workers/gaps.py then decides the outcome.
Workers import this module, so it may use only the standard library.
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
    "describe_exception",
]

MAX_EXCEPTION_MESSAGE_LENGTH = 1000
# HTTP statuses that do not depend on the input: the cause is the address, the API key, a quota or a gateway.
ACCESS_ERROR_HTTP_STATUSES = (401, 403, 404, 407, 408, 429, 502, 503, 504)


class Missing(Exception):
    """A runtime is not installed. The message says how to get it."""


class CannotJudge(Exception):
    """A problem that is not the runtime's fault, so it must never become a finding. Workers may raise it."""


class Lacks(CannotJudge):
    """The runtime turned out to lack a capability. The harness checks whether its gaps.toml declares that."""

    def __init__(self, capability: str, detail: str = "") -> None:
        super().__init__(f"the runtime lacks the capability {capability}")
        self.capability, self.detail = capability, detail


class DeclaredAbsent(Unsupported):
    """The runtime refused something that it is declared to lack. Only the harness raises this."""

    def __init__(self, capability: str, reason: str) -> None:
        super().__init__(reason)
        self.capability = capability


class BadAdapter(CannotJudge):
    """An adapter declares a kind, role, trait or parameter that roles.py does not define."""


@dataclass(frozen=True)
class Raised:
    """The exception, crash or hang that a call produced in place of a return value."""

    type: str  # the exception's class name, or one of FATAL
    message: str
    blame: Literal[
        "runtime",
        "unsupported",  # the adapter raised NotImplementedError (a builtin, so it works in repro scripts)
        "adapter",  # the adapter's call does not match this release's API
        "installation",  # the runtime cannot import a dependency
        "access",  # an external server is unreachable, or rejects our requests
    ] = "runtime"
    # The runtime's function that raised the exception, such as "core.py: decode".
    raised_in_function: str = field(default="", compare=False)

    CRASH_AND_HANG_TYPES = ("crash", "hang")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def describe_exception(
    error: BaseException, own_code: tuple[str, ...], by_url: bool, redact: Callable[[str], str] = str
) -> Raised:
    """Summarize an exception, and assign the blame for it.

    `own_code` lists the folders of this project and of the adapter.
    """
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = [
        code
        for code in frames
        if code.co_name not in ("__getattr__", "__getattribute__") and "importlib" not in code.co_filename
    ][-1]
    raised_in_our_code = origin.co_filename.startswith(own_code)
    type_and_message = type(error).__name__, redact(str(error)).strip()[:MAX_EXCEPTION_MESSAGE_LENGTH]
    if isinstance(error, CannotJudge) or (by_url and _is_network_or_auth_error(error)):
        return Raised(*type_and_message, "access")
    if raised_in_our_code and isinstance(error, NotImplementedError):
        return Raised(*type_and_message, "unsupported")
    if raised_in_our_code and isinstance(error, (ImportError, AttributeError, NameError, TypeError)):
        return Raised(*type_and_message, "adapter")
    place = "" if raised_in_our_code else f"{origin.co_filename.rpartition('/')[2]}: {origin.co_name}"
    return Raised(*type_and_message, "installation" if isinstance(error, ImportError) else "runtime", place)


def _is_network_or_auth_error(error: BaseException) -> bool:
    """urllib's errors have a `code`, while httpx's and requests' have a `response`."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return status in ACCESS_ERROR_HTTP_STATUSES
    cause = error.__cause__ or error.__context__
    return isinstance(error, OSError) or (cause is not None and _is_network_or_auth_error(cause))
