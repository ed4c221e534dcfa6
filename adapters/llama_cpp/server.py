"""Starts llama-server, and calls its native endpoints.

These calls bypass the shared HTTP transport for two reasons. A sweep sends thousands of small requests, which
is faster on one persistent connection. And ledger entries match errors from these endpoints as RuntimeError.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from llm_conformance.adapters.shared.launcher import LOG_FILE, NAME, inherited_environ, running_server

# `-ngl 0` is not enough: without `--device none`, large batches are still offloaded to a GPU.
COMMAND = [
    *("-m", f"{NAME}.gguf", "--host", "127.0.0.1", "--port", "$PORT", "--device", "none"),
    *("--log-verbosity", "1"),
]
LOG_FLAGS = ["--log-file", LOG_FILE]


def program_output(program: Path | str, flag: str) -> str:
    result = subprocess.run(
        [program, flag], env=inherited_environ(), capture_output=True, errors="replace", timeout=60
    )
    return result.stderr + result.stdout


@contextlib.contextmanager
def serve(program: Path, gguf: Path, flags: Sequence[str] = ()) -> Iterator[int]:
    """Yields the server's port."""
    with running_server(gguf, [*COMMAND, *LOG_FLAGS, *flags], program, ready="/health") as server:
        yield server["port"]


# One persistent connection per (host, port).
persistent_connection = functools.lru_cache(4)(http.client.HTTPConnection)


def post(port: int, path: str, body: Any, retry: bool = True) -> Any:
    connection = persistent_connection("127.0.0.1", port)
    try:
        connection.request("POST", path, json.dumps(body).encode())
        response = connection.getresponse()
    except ConnectionError:  # The server closes idle connections.
        connection.close()
        if retry:
            return post(port, path, body, retry=False)
        raise
    text = response.read().decode()
    if response.status != 200:
        connection.close()  # old builds leave a rejected request's body unread, which corrupts the next
        raise RuntimeError(f"HTTP {response.status}: {text}")
    return json.loads(text)
