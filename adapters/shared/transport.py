"""HTTP to an OpenAI-protocol server, within limits, and without letting its key out."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

MOST_BYTES = 4 << 20  # of one answer. How long that may take is the caller's matter: see --timeout.


class ServerError(Exception):
    """An answer that cannot be read, or that reports an error. `code` is its HTTP status."""

    def __init__(self, message: str, code: int = 200) -> None:
        super().__init__(message)
        self.code = code


def key_of(server: dict[str, Any]) -> str:
    key = os.environ.get(server.get("key_variable", ""), "").strip()
    if not (key.isascii() and key.isprintable()):  # http.client would quote it in its refusal
        raise PermissionError(f"${server['key_variable']} holds a character that no key has")
    return key


def without_key(server: dict[str, Any], text: str) -> str:
    """A very short key is a placeholder, and may be part of a right answer."""
    key = key_of(server)
    return text.replace(key, f"${server['key_variable']}") if len(key) >= 8 else text


@contextlib.contextmanager
def sent(server: dict[str, Any], path: str, body: Any = None) -> Iterator[http.client.HTTPConnection]:
    """No redirect is followed and no proxy is used, so the key goes to this address alone."""
    url, key = urlsplit(server["url"].rstrip("/") + path), key_of(server)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(url.netloc)) as connection:
        connection.connect()
        try:
            connection.request("POST" if body else "GET", url.path, body and json.dumps(body), headers)
            yield connection
        except (ConnectionError, http.client.HTTPException) as error:
            time.sleep(0.3)  # for a server that is dying to be dead
            if "process" in server and server["process"].poll() is not None:
                raise ConnectionError(f"the server exited with status {server['process'].poll()}") from error
            raise ServerError(f"the connection ended before the answer ({type(error).__name__})") from error


def fetch(server: dict[str, Any], path: str, body: Any = None) -> tuple[str, bytes]:
    """The type and the content of a successful answer."""
    with sent(server, path, body) as connection:
        response = connection.getresponse()
        content = response.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ServerError(f"the answer is longer than {MOST_BYTES:,} bytes")
    if response.status != 200:
        said = " ".join(without_key(server, content.decode(errors="replace")).split())
        raise ServerError(f"HTTP {response.status} from {path}: {said[:300]}", response.status)
    return response.getheader("Content-Type", ""), content


def generates(server: dict[str, Any]) -> bool:
    """Whether it gives one token to the plainest of requests."""
    try:
        fetch(
            server,
            "/completions",
            {"model": server["model"], "prompt": "a", "max_tokens": 1, "temperature": 0},
        )
    except (ServerError, ConnectionError):
        return False
    return True


@contextlib.contextmanager
def watched(server: dict[str, Any]) -> Iterator[None]:
    """A request can break a server and leave its process running. That is no fault of the next request."""
    if server.get("broken") and "restart" in server:
        server["restart"]()
    elif server.get("broken") and not generates(server):
        raise ConnectionError("it has not answered since a request broke it; start it again")
    server["broken"] = False
    if "generated" not in server:
        server["generated"] = generates(server)
    try:
        yield
    except ServerError as error:
        server["broken"] = server["generated"] and not generates(server)
        raise ServerError(
            f"{error}{', and then it answers nothing' * server['broken']}", error.code
        ) from None
