"""Starts a llama-server on the loopback address, and talks to it."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def serve(program: Path, gguf: Path, flags: Sequence[str] = ()) -> Iterator[int]:
    """Yields the server's port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(program), "-m", str(gguf), "--host", "127.0.0.1", "--port", str(port), *flags]
    server = subprocess.Popen([*command, "--log-verbosity", "1"])
    try:
        while server.poll() is None:
            with contextlib.suppress(ConnectionError, RuntimeError):
                post(port, "/tokenize", {"content": ""})
                break
            time.sleep(0.02)
        else:
            raise RuntimeError(f"llama-server exited with status {server.returncode} while loading")
        yield port
    finally:
        server.kill()
        server.wait()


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
        raise RuntimeError(f"HTTP {response.status}: {answer}")
    return json.loads(answer)
