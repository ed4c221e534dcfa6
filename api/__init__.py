"""A conformance suite for LLM runtimes. docs/python.md describes `check` and what it returns."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_conformance.harness.library import Finding, Report, Result, Status, UsageError, check

__all__ = ["Finding", "Report", "Result", "Status", "UsageError", "check"]


def __getattr__(name: str) -> Any:
    """Import the harness lazily: every worker process imports this package, and few need the harness."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from llm_conformance.harness import library

    return getattr(library, name)
