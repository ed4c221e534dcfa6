"""HTTP requests to an OpenAI-protocol server, with size and time limits, and with the API key redacted.

A `server` is a dict with its `url`, its `model` name, and the `probe_seconds` allowed for a health check.
It may also have `key_variable`, the environment variable that holds the API key. A server that we started has
its `process` and a `restart` function. The functions here store what they learn in the same dict.
"""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from llm_conformance.adapters.http_protocols.budget import reserve, settle

MAX_RESPONSE_BYTES = 4 << 20  # for a request without max_tokens. The caller limits the time: see --timeout.
# A token's chunk has about 300 bytes, or 2,000 with log probabilities. Far more means runaway output.
MAX_BYTES_PER_TOKEN, MAX_OVERHEAD_BYTES = 4 << 10, 64 << 10
# A gateway in front of someone else's server returns these whatever the request is.
GATEWAY_STATUSES = (408, 429, 502, 503, 504)
RETRY_SECONDS = (0.25, 1, 4)
MAX_WAIT_IN_PROBE_SECONDS = (
    4  # for Retry-After. That is half of --timeout, after which a call counts as a hang
)
# Well below --timeout, so that a server that an error has left stuck is restarted, and not taken for a hang.
LOADED_TEST_MODEL_PROBE_SECONDS = 10
_HEALTH_CHECK_LOCK = threading.Lock()  # concurrent requests must not each restart the server


class ServerError(Exception):
    """A response that reports an error or cannot be parsed. `code` is its HTTP status."""

    def __init__(self, message: str, code: int = 200) -> None:
        super().__init__(message)
        self.code = code


def read_api_key(server: dict[str, Any]) -> str:
    key = os.environ.get(server.get("key_variable", ""), "").strip()
    if not (key.isascii() and key.isprintable()):  # http.client would quote the key in its own error
        raise PermissionError(f"the API key in ${server['key_variable']} must be printable ASCII")
    return key


def redact_api_key(server: dict[str, Any], text: str) -> str:
    """A very short key is left alone: it is a placeholder, and may occur in a correct response."""
    key = read_api_key(server)
    # A server that echoes the key may escape any of its characters, in JSON or URL style.
    pattern = "".join(rf"(?:\\{{0,7}}{re.escape(c)}|(?i:\\{{1,4}}u00{ord(c):x}|%{ord(c):x}))" for c in key)
    return re.sub(pattern, f"${server['key_variable']}", text) if len(key) >= 8 else text


def _raise_if_server_exited(server: dict[str, Any], error: Exception) -> None:
    if "process" in server and (status := server["process"].poll()) is not None:
        raise ConnectionError(f"the server exited with status {status}") from error


@contextlib.contextmanager
def open_request(
    server: dict[str, Any], path: str, body: Any = None, seconds: float | None = None
) -> Iterator[http.client.HTTPConnection]:
    """Sends a request and yields its connection.

    No redirect is followed and no proxy is used, so the API key goes only to this address.
    """
    url, key = urlsplit(server["url"].rstrip("/") + path), read_api_key(server)
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    if path == "/messages":
        headers |= {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
    connection_class = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    timeout = seconds or socket.getdefaulttimeout()
    with contextlib.closing(
        connection_class(url.netloc, timeout=server.get("connect_seconds", timeout))
    ) as connection:
        try:
            connection.connect()
        except TimeoutError:
            raise ConnectionError(f"no connection to {url.netloc} within {connection.timeout} s") from None
        except ConnectionRefusedError as error:
            _raise_if_server_exited(server, error)
            raise
        connection.sock.settimeout(timeout)
        try:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request("POST" if body else "GET", url.path, text, headers)
            yield connection
        except (ConnectionError, http.client.HTTPException) as error:
            time.sleep(0.3)  # gives a crashing server time to exit
            _raise_if_server_exited(server, error)
            raise ServerError(
                f"the connection closed before the response was complete ({type(error).__name__})"
            ) from error


def fetch_once(server: dict[str, Any], path: str, body: Any, seconds: float | None) -> tuple[int, Any, bytes]:
    """Returns the status, headers and content of the response."""
    reserve(server, body)
    max_bytes = MAX_RESPONSE_BYTES
    for key in {"max_tokens", "max_output_tokens"}.intersection(body or ()):
        max_bytes = MAX_OVERHEAD_BYTES + MAX_BYTES_PER_TOKEN * body[key] * body.get("n", 1)
    content, start = b"", time.monotonic()
    with open_request(server, path, body, seconds) as connection, connection.getresponse() as response:
        while len(content) <= max_bytes and (piece := response.read1(1 << 16)):
            content += piece
            if seconds and time.monotonic() - start > seconds:  # keep-alives reset the socket's timeout
                raise TimeoutError
    if len(content) > max_bytes and response.status == 200:
        raise ServerError(
            f"the response is longer than {max_bytes:,} bytes, far more than the request allows"
        )
    settle(server, body, response.status, content)
    return response.status, response.headers, content


def seconds_to_wait(retry_after: str) -> float:
    """The header has seconds or a date."""
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError, TypeError):
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0


def fetch(
    server: dict[str, Any], path: str, body: Any = None, seconds: float | None = None
) -> tuple[str, bytes]:
    """Returns the content type and content of a successful response. Gateway errors are retried."""
    retried_statuses = () if "process" in server else GATEWAY_STATUSES  # our own servers have no gateway
    # Only the first request of an outage waits for it to end.
    pauses, patience = [] if server.get("unavailable") else list(RETRY_SECONDS), MAX_WAIT_IN_PROBE_SECONDS
    while True:
        if (wait := server.get("retry_at", 0) - time.monotonic()) > 0:
            if (patience := patience - wait / server["probe_seconds"]) < 0:
                raise ConnectionError(
                    f"the server asks to wait {wait:.0f} s before the next request (Retry-After)"
                )
            time.sleep(wait)
        status, headers, content = fetch_once(server, path, body, seconds)
        if status in retried_statuses and "Retry-After" in headers:
            server["retry_at"] = time.monotonic() + seconds_to_wait(headers["Retry-After"])
        if status not in retried_statuses or not pauses:
            break
        time.sleep(pauses.pop(0))
    server["unavailable"] = status in retried_statuses
    if status == 200:
        return headers.get("Content-Type", ""), content
    error_text = " ".join(redact_api_key(server, content.decode(errors="replace")).split())
    message = f"HTTP {status} from {path}: {error_text[:300]}"
    if status in retried_statuses:
        raise ConnectionError(f"the server is still unavailable after several retries: {message}")
    raise ServerError(message, status)


def can_generate(server: dict[str, Any]) -> bool:
    """Whether either endpoint generates one token. Raises TimeoutError if both time out."""
    seconds, timeouts = server["probe_seconds"], 0
    prompts: dict[str, Any] = {
        "/completions": {"prompt": "a"},
        "/chat/completions": {"messages": [{"role": "user", "content": "a"}]},
    }
    for path, prompt in prompts.items():
        body = {"model": server["model"], "max_tokens": 1, "temperature": 0, **prompt}
        try:
            fetch(server, path, body, seconds)
            return True
        except (ServerError, ConnectionError):
            continue
        except (TimeoutError, socket.timeout):  # noqa: UP041 (two classes before Python 3.10)
            timeouts += 1
    if timeouts == len(prompts):
        raise TimeoutError(
            f"a request for one token got no response within {seconds:g} s, "
            "from either /completions or /chat/completions"
        )
    return False


def can_still_generate(server: dict[str, Any]) -> bool:
    if "restart" in server:
        server = server | {"probe_seconds": LOADED_TEST_MODEL_PROBE_SECONDS}
    with contextlib.suppress(TimeoutError):
        return can_generate(server)
    return False


def _make_ready(server: dict[str, Any]) -> None:
    if server.get("broken") and "restart" in server:
        server["restart"]()
    elif server.get("broken") and not can_still_generate(server):
        raise ConnectionError("the server has not responded since an earlier request broke it; restart it")
    server["broken"] = False
    if "worked_at_start" not in server and "timeout_at_start" not in server:
        try:
            server["worked_at_start"] = can_generate(server)
        except TimeoutError as error:
            server["timeout_at_start"] = str(error)  # so that a run waits for it only once
    if "timeout_at_start" in server:
        raise TimeoutError(server["timeout_at_start"])


@contextlib.contextmanager
def health_checks(server: dict[str, Any]) -> Iterator[None]:
    """Checks the server before a request, and again after an error.

    A request can break a server without ending its process. The next request must not be blamed for that.
    """
    with _HEALTH_CHECK_LOCK:
        _make_ready(server)
    try:
        yield
    except ServerError as error:
        server["broken"] = server["worked_at_start"] and not can_still_generate(server)
        aftermath = ", and then it answers nothing" if server["broken"] else ""  # ledger entries match this
        raise ServerError(f"{error}{aftermath}", error.code) from None
