"""Starts a server on 127.0.0.1 with the scripted model, in a folder of its own."""

from __future__ import annotations

import contextlib
import os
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

from llm_conformance.adapters.shared.transport import ServerError, fetch, generates

NAME = "scripted"  # of the model in requests, and of its copy in the server's folder
LOG = "server.log"  # in that folder. If a server writes it and fails to start, its first error is reported
PROBE_SECONDS = 120  # for one token, which may include loading the model
PRIVATE = {
    **dict.fromkeys(
        ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_HUB_CACHE"), "$STATE"
    ),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"),
}
# Servers take options from these variables: their key, address, model and template among them.
IGNORED = ("LLAMA_", "AIP_", "OLLAMA_", "VLLM_", "LLM_CONFORMANCE_")
# However we end, our end of the pipe closes. The server's processes and its folder then go too.
LIFELINE = 'exec 3<&0; (read _ <&3; rm -rf "$0"; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'


@contextlib.contextmanager
def launch(**how: Any) -> Iterator[dict[str, Any]]:
    """The server that `started` gives for these arguments, which can be started afresh."""
    server: dict[str, Any] = {}
    with contextlib.ExitStack() as running:

        def restart() -> None:
            running.close()
            server.update(running.enter_context(started(**how)), restart=restart)
            server["generated"] = generates(server)  # some load the model only now

        restart()
        yield server


@contextlib.contextmanager
def started(
    model: Path,
    command: Sequence[str],
    program: Path | None = None,
    environ: Mapping[str, str] | None = None,
    side_files: Mapping[str, str] | None = None,
    then: Sequence[str] = (),
    ready: str = "/v1/models",
) -> Iterator[dict[str, Any]]:
    """`command` has the arguments of the program, or else of Python, and `then` those to run once it answers.

    $PORT and $STATE stand for the server's port and its folder, which also gets the `side_files`.
    The server has started once the path `ready` answers.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    state, executable = tempfile.mkdtemp(prefix="server-"), str(program or sys.executable)
    copy = shutil.copytree if model.is_dir() else shutil.copyfile  # Ollama refuses a link
    copy(model, Path(state, NAME + (model.suffix if model.is_file() else "")))
    for name, text in (side_files or {}).items():
        Path(state, name).write_text(text, encoding="utf-8")

    def filled(text: str) -> str:
        return Template(text).safe_substitute(PORT=port, STATE=state)

    env = inherited_environ()
    env |= {name: filled(value) for name, value in {**PRIVATE, **(environ or {})}.items()}
    env["PYTHONUSERBASE"] = site.getuserbase()  # which would else move with HOME
    arguments = ["/bin/sh", "-c", LIFELINE, state, executable, *map(filled, command)]
    with subprocess.Popen(
        arguments, cwd=state, env=env, stdin=subprocess.PIPE, start_new_session=True
    ) as process:
        root = f"http://127.0.0.1:{port}"
        while not answers({"url": root, "process": process}, ready):
            if process.poll() is not None:
                raise start_failure(process.returncode, Path(state, LOG))
            time.sleep(0.02)
        if then:
            done = subprocess.run(
                [executable, *then], cwd=state, env=env, capture_output=True, errors="replace"
            )
            if done.returncode:
                raise RuntimeError(
                    f"`{' '.join(then)}` failed: {done.stderr.rpartition('Error: ')[2][-300:]}"
                )
        yield {
            "url": f"{root}/v1",
            "port": port,
            "model": NAME,
            "process": process,
            "probe_seconds": PROBE_SECONDS,
        }


def inherited_environ() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(IGNORED)}


def start_failure(status: int, log: Path) -> Exception:
    if status == 2:  # a usage error
        return NotImplementedError("server-options: its server does not take our options")
    message = f"the server exited with status {status} as it started"
    if status <= 0:  # a signal ended it, which is a crash
        return ConnectionError(message)
    errors = re.findall(r"\berror\b.*", log.read_text(errors="replace")) if log.exists() else []
    return RuntimeError(": ".join([message, *errors[:1]]))


def answers(server: dict[str, Any], path: str = "/models") -> bool:
    try:
        fetch(server, path)
    except (ConnectionError, ServerError) as error:
        return isinstance(error, ServerError) and error.code != 503  # which says that it is loading
    return True
