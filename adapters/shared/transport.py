"""HTTP to an OpenAI-protocol server, within limits, and without letting its key out."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

MOST_BYTES = 4 << 20  # of one response. How long that may take is the caller's matter: see --timeout.
# A token's chunk has some 300 bytes, or 2,000 with its log probabilities. Anything longer is a runaway.
BYTES_PER_TOKEN, BYTES_BESIDE_TOKENS = 4 << 10, 64 << 10
GATEWAY_STATUSES = (408, 429, 502, 503, 504)  # from someone else's server, these say nothing of the request
RETRY_SECONDS = (0.25, 1, 4)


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
    # A server that echoes the key may escape any of its characters, as JSON or as a URL does.
    pattern = "".join(rf"(?:\\{{0,7}}{re.escape(c)}|(?i:\\{{1,4}}u00{ord(c):x}|%{ord(c):x}))" for c in key)
    return re.sub(pattern, f"${server['key_variable']}", text) if len(key) >= 8 else text


@contextlib.contextmanager
def sent(
    server: dict[str, Any], path: str, body: Any = None, seconds: float | None = None
) -> Iterator[http.client.HTTPConnection]:
    """No redirect is followed and no proxy is used, so the key goes to this address alone."""
    url, key = urlsplit(server["url"].rstrip("/") + path), key_of(server)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(url.netloc, timeout=seconds or socket.getdefaulttimeout())) as connection:
        connection.connect()
        try:
            connection.request("POST" if body else "GET", url.path, body and json.dumps(body), headers)
            yield connection
        except (ConnectionError, http.client.HTTPException) as error:
            time.sleep(0.3)  # for a server that is dying to be dead
            if "process" in server and server["process"].poll() is not None:
                raise ConnectionError(f"the server exited with status {server['process'].poll()}") from error
            raise ServerError(f"the connection ended before the answer ({type(error).__name__})") from error


def exchange(server: dict[str, Any], path: str, body: Any, seconds: float | None) -> tuple[int, str, bytes]:
    """The status, the content type and the content of one response."""
    most = (
        BYTES_BESIDE_TOKENS + BYTES_PER_TOKEN * body["max_tokens"]
        if "max_tokens" in (body or {})
        else MOST_BYTES
    )
    content, start = b"", time.monotonic()
    with sent(server, path, body, seconds) as connection, connection.getresponse() as response:
        while len(content) <= most and (piece := response.read1(1 << 16)):
            content += piece
            if seconds and time.monotonic() - start > seconds:  # keep-alives reset the socket's timeout
                raise TimeoutError
    if len(content) > most and response.status == 200:
        raise ServerError(f"the answer is longer than {most:,} bytes, far more than the request allows")
    return response.status, response.getheader("Content-Type", ""), content


def fetch(
    server: dict[str, Any], path: str, body: Any = None, seconds: float | None = None
) -> tuple[str, bytes]:
    """The type and the content of a successful answer. A server that we started has no gateway before it."""
    retried = () if "process" in server else GATEWAY_STATUSES
    status, kind, content = exchange(server, path, body, seconds)
    for pause in () if server.get("unavailable") else RETRY_SECONDS:  # one outage is waited for once
        if status in retried:
            time.sleep(pause)
            status, kind, content = exchange(server, path, body, seconds)
    server["unavailable"] = status in retried
    if status == 200:
        return kind, content
    said = " ".join(without_key(server, content.decode(errors="replace")).split())
    message = f"HTTP {status} from {path}: {said[:300]}"
    if status in retried:
        raise ConnectionError(f"it is still unavailable after retries: {message}")
    raise ServerError(message, status)


def generates(server: dict[str, Any]) -> bool:
    """Whether it gives one token through either route. Raises TimeoutError if it answers on neither."""
    seconds, timeouts = server["probe_seconds"], 0
    prompts: dict[str, Any] = {
        "/completions": {"prompt": "a"},
        "/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    }
    for path, prompt in prompts.items():
        try:
            fetch(
                server, path, {"model": server["model"], "max_tokens": 1, "temperature": 0, **prompt}, seconds
            )
            return True
        except (ServerError, ConnectionError):
            continue
        except (TimeoutError, socket.timeout):  # noqa: UP041 (two classes before Python 3.10)
            timeouts += 1
    if timeouts == len(prompts):
        raise TimeoutError(f"a request for one token got no answer within {seconds:g} s, on either route")
    return False


def still_generates(server: dict[str, Any]) -> bool:
    with contextlib.suppress(TimeoutError):
        return generates(server)
    return False


@contextlib.contextmanager
def watched(server: dict[str, Any]) -> Iterator[None]:
    """A request can break a server and leave its process running. That is no fault of the next request."""
    if server.get("broken") and "restart" in server:
        server["restart"]()
    elif server.get("broken") and not still_generates(server):
        raise ConnectionError("it has not answered since a request broke it; start it again")
    server["broken"] = False
    if "generated" not in server and "silence" not in server:
        try:
            server["generated"] = generates(server)
        except TimeoutError as error:
            server["silence"] = str(error)  # so that a run waits for it only once
    if "silence" in server:
        raise TimeoutError(server["silence"])
    try:
        yield
    except ServerError as error:
        server["broken"] = server["generated"] and not still_generates(server)
        aftermath = ", and then it answers nothing" if server["broken"] else ""
        raise ServerError(f"{error}{aftermath}", error.code) from None
