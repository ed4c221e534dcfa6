"""Counts the requests and tokens that are sent to someone else's server, where they may cost money.

A `server` with a `budget` has the same keys in `spent`. Requests that search for the context limit are
counted under the prefix "context_", and have no limit.
"""

from __future__ import annotations

import json
import re
import threading
from typing import Any

from llm_conformance.adapters.errors import CannotJudge

BYTES_PER_TOKEN = 3  # a cautious estimate, for a request whose response has no token counts
_LOCK = threading.Lock()


def estimate_tokens(body: dict[str, Any]) -> int:
    return len(json.dumps(body)) // BYTES_PER_TOKEN + body.get("max_tokens", body.get("max_output_tokens", 0))


def _add(server: dict[str, Any], requests: int, tokens: int) -> None:
    prefix = "context_" if server.get("searches_context") else ""
    for name, amount in ((f"{prefix}requests", requests), (f"{prefix}tokens", tokens)):
        server["spent"][name] = server["spent"].get(name, 0) + amount


def reserve(server: dict[str, Any], body: dict[str, Any] | None) -> None:
    """Counts a request by its estimate. Raises CannotJudge if it might exceed the budget."""
    if not body or "budget" not in server:
        return
    with _LOCK:
        for name, amount in {"requests": 1, "tokens": estimate_tokens(body)}.items():
            limit = server["budget"][name]
            if not server.get("searches_context") and server["spent"].get(name, 0) + amount > limit:
                raise CannotJudge(
                    f"this run's budget of {limit:,} {name} is used up. Select fewer checks with --property "
                    "or --protocol, or raise --effort"
                )
        _add(server, 1, estimate_tokens(body))


def settle(server: dict[str, Any], body: dict[str, Any] | None, status: int, content: bytes) -> None:
    """Replaces the estimate with the response's own counts. A refused request uses no tokens."""
    if not body or "budget" not in server:
        return
    pattern = rb'"(prompt|completion|input|output|cache_\w+_input)_tokens": ?(\d{1,9})'
    reported = sum(map(int, dict(re.findall(pattern, content)).values()))
    if reported or 400 <= status < 500:
        with _LOCK:
            _add(server, 0, reported - estimate_tokens(body))
