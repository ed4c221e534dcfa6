"""Starts a llama-server on the loopback address, and talks to it."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


def environ() -> dict[str, str]:
    """llama-server takes options from these variables: its key, port, model and template among them."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "AIP_"))}


def output_of(program: Path | str, flag: str) -> str:
    done = subprocess.run([program, flag], env=environ(), capture_output=True, errors="replace", timeout=60)
    return done.stderr + done.stdout


@contextlib.contextmanager
def serve(program: Path, gguf: Path, flags: Sequence[str] = ()) -> Iterator[int]:
    """Yields the server's port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(program), "-m", str(gguf), "--host", "127.0.0.1", "--port", str(port), *flags]
    # With `-ngl 0` it would still hand large batches to a GPU.
    server = subprocess.Popen([*command, "--device", "none", "--log-verbosity", "1"], env=environ())
    try:
        while server.poll() is None and not is_ready(port):
            time.sleep(0.02)
        if server.returncode is not None:
            # A signal ended it, or it gave up.
            kind = ConnectionError if server.returncode <= 0 else RuntimeError
            raise kind(f"llama-server exited with status {server.returncode} while loading")
        yield port
    finally:
        server.kill()
        server.wait()


def is_ready(port: int) -> bool:
    try:
        post(port, "/tokenize", {"content": ""})
    except (ConnectionError, RuntimeError) as error:
        return isinstance(error, RuntimeError) and not str(error).startswith("HTTP 503")
    return True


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
