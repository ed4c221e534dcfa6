"""Starts a server for the scripted model on 127.0.0.1, in its own temporary folder."""

from __future__ import annotations

import contextlib
import os
import random
import re
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from llm_conformance.adapters.http_protocols.transport import ServerError, can_generate, fetch

NAME = "scripted"  # the model's name in requests, and the name of its copy in the server's folder
LOG_FILE = "server.log"  # in the server's folder. If the server fails to start, its first error is reported
SERVER_PORTS = range(20000, 30000)  # below those that Linux and macOS give to sockets that ask for any port
PROBE_SECONDS = 120  # to generate one token, which may include loading the model
ISOLATED_ENVIRON = {
    **dict.fromkeys(
        ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_HUB_CACHE"), "$STATE"
    ),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
}
# Servers read options from these variables, including their API key, address, model and template.
UNINHERITED_ENV_VAR_PREFIXES = ("LLAMA_", "AIP_", "OLLAMA_", "VLLM_", "LLM_CONFORMANCE_")
# However this process ends, its end of the pipe closes. The shell then removes the folder and the server.
CLEANUP_WRAPPER = 'exec 3<&0; (read _ <&3; rm -rf "$0"; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'


@contextlib.contextmanager
def launch(**launch_options: Any) -> Iterator[dict[str, Any]]:
    """Like `running_server`, but the server also has a `restart` function."""
    server: dict[str, Any] = {}
    with contextlib.ExitStack() as running:

        def restart() -> None:
            running.close()
            server.update(running.enter_context(running_server(**launch_options)), restart=restart)
            server["worked_at_start"] = can_generate(server)  # some servers load the model only now

        restart()
        yield server


@contextlib.contextmanager
def running_server(
    model: Path | None,
    command: Sequence[str],
    program: Path | None = None,
    environ: Mapping[str, str] | None = None,
    side_files: Mapping[str, str] | None = None,
    then: Sequence[str] = (),
    ready: str = "/v1/models",
) -> Iterator[dict[str, Any]]:
    """Runs `program` (by default Python) with the arguments `command`, and yields once the server is up.

    The server is up when the path `ready` responds. If `then` is given, the program is then run once more,
    with those arguments. `side_files` are written to the server's folder. In `command` and `environ`, $PORT
    and $STATE stand for the server's port and folder.
    """
    port_lock = lock_free_port()
    port = port_lock.getsockname()[1]
    folder, executable = tempfile.mkdtemp(prefix="server-"), str(program or sys.executable)
    if model:
        copy = shutil.copytree if model.is_dir() else shutil.copyfile  # Ollama refuses a symlink
        copy(model, Path(folder, NAME + (model.suffix if model.is_file() else "")))
    for name, text in (side_files or {}).items():
        Path(folder, name).write_text(text, encoding="utf-8")

    def substitute(text: str) -> str:
        return Template(text).safe_substitute(PORT=port, STATE=folder)

    env = inherited_environ()
    env |= {name: substitute(value) for name, value in {**ISOLATED_ENVIRON, **(environ or {})}.items()}
    env["PYTHONUSERBASE"] = site.getuserbase()  # or it would move with HOME
    arguments = ["/bin/sh", "-c", CLEANUP_WRAPPER, folder, executable, *map(substitute, command)]
    process = subprocess.Popen(arguments, cwd=folder, env=env, stdin=subprocess.PIPE, start_new_session=True)
    with port_lock, process:
        root = f"http://127.0.0.1:{port}"
        while not is_responding({"url": root, "process": process}, ready):
            if process.poll() is not None:
                raise startup_error(process.returncode, Path(folder, LOG_FILE))
            time.sleep(0.02)
        if then:
            setup = subprocess.run(
                [executable, *then], cwd=folder, env=env, capture_output=True, errors="replace"
            )
            if setup.returncode:
                raise RuntimeError(
                    f"`{' '.join(then)}` failed: {setup.stderr.rpartition('Error: ')[2][-300:]}"
                )
        yield {
            "url": f"{root}/v1",
            "port": port,
            "model": NAME,
            "process": process,
            "probe_seconds": PROBE_SECONDS,
        }


def lock_free_port() -> socket.socket:
    """A UDP socket whose port number is free for TCP. While it is open, no other launcher takes that number.

    A server may need many seconds to bind its port. If another took it meanwhile, we would test that one.
    """
    for port in random.SystemRandom().sample(SERVER_PORTS, len(SERVER_PORTS)):
        lock = socket.socket(type=socket.SOCK_DGRAM)
        try:
            lock.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock.close()
        else:
            return lock
    raise RuntimeError(f"no port from {SERVER_PORTS[0]} to {SERVER_PORTS[-1]} is free on 127.0.0.1")


def inherited_environ() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(UNINHERITED_ENV_VAR_PREFIXES)
    }


def startup_error(status: int, log: Path) -> Exception:
    if status == 2:  # a usage error
        return NotImplementedError(
            "server-options: this release of the server rejects the command-line options we pass"
        )
    message = f"the server exited with status {status} during startup"
    if status <= 0:  # killed by a signal, which counts as a crash
        return ConnectionError(message)
    errors = re.findall(r"\berror\b.*", log.read_text(errors="replace")) if log.exists() else []
    return RuntimeError(": ".join([message, *errors[:1]]))


def is_responding(server: dict[str, Any], path: str = "/models") -> bool:
    try:
        fetch(server, path)
    except (ConnectionError, ServerError) as error:
        return isinstance(error, ServerError) and error.code != 503  # 503: still loading
    return True
