"""llama-server's native routes.

They do not go through the shared transport: a sweep sends thousands of small requests, which are faster on
one kept connection, and ledgers know a refusal of these routes as a RuntimeError.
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

from llm_conformance.adapters.shared.launcher import LOG, NAME, inherited_environ, started

# With `-ngl 0` in place of `--device none` it would still hand large batches to a GPU.
COMMAND = [
    *("-m", f"{NAME}.gguf", "--host", "127.0.0.1", "--port", "$PORT", "--device", "none"),
    *("--log-verbosity", "1", "--log-file", LOG),
]


def output_of(program: Path | str, flag: str) -> str:
    done = subprocess.run(
        [program, flag], env=inherited_environ(), capture_output=True, errors="replace", timeout=60
    )
    return done.stderr + done.stdout


@contextlib.contextmanager
def serve(program: Path, gguf: Path, flags: Sequence[str] = ()) -> Iterator[int]:
    """Yields the server's port."""
    with started(gguf, [*COMMAND, *flags], program, ready="/health") as server:
        yield server["port"]


CONNECTION = functools.lru_cache(4)(http.client.HTTPConnection)


def post(port: int, path: str, body: Any, again: bool = True) -> Any:
    connection = CONNECTION("127.0.0.1", port)
    try:
        connection.request("POST", path, json.dumps(body).encode())
        response = connection.getresponse()
    except ConnectionError:  # The server closes a connection that lies idle.
        connection.close()
        if again:
            return post(port, path, body, again=False)
        raise
    answer = response.read().decode()
    if response.status != 200:
        connection.close()  # old builds leave a refused request unread, and take it for the next
        raise RuntimeError(f"HTTP {response.status}: {answer}")
    return json.loads(answer)
