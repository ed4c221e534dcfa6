"""What a server adapter's provider returns: how to launch the server, and shell scripts for repro bundles."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import Function, Load
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import ISOLATED_ENVIRON, NAME, launch

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body
    from llm_conformance.fixtures.assets import Asset

LOOPBACK = ("--host", "127.0.0.1", "--port", "$PORT")
SCRIPTED_MODEL_NOTE = (
    "Servers ran a tiny test model: the real tokenizer and chat template, "
    "with weights whose output we control."
)


def launched(model: Asset, command: Sequence[str], *notes: str, **arguments: Any) -> Load:
    """A Load that starts a server. The keyword arguments are passed to `running_server`."""
    arguments = {"model": model, "command": list(command), **arguments}
    return Load(launch, arguments, (SCRIPTED_MODEL_NOTE, *notes), memoize=True, shell=_shell_scripts)


def _shell_scripts(
    arguments: Mapping[str, Any], operation: Function, input: Any, **options: Any
) -> dict[str, str]:
    server = {"url": "http://127.0.0.1:${PORT:-8000}/v1", "model": NAME}
    return {"serve.sh": _serve_sh(**arguments), **request_sh(server, operation, input, **options)}


def _serve_sh(
    model: str,
    command: Sequence[str],
    program: Path | None = None,
    environ: Mapping[str, str] | None = None,
    side_files: Mapping[str, str] | None = None,
    then: Sequence[str] = (),
) -> str:
    """The arguments come from our own adapters, so any $ in them is meant for the shell to expand."""
    name = program.name if program else "python"
    lines = [
        "#!/bin/sh",
        "# Starts the server. Run make_model.py first, with the same arguments as repro.py.",
        "PORT=${PORT:-8000} STATE=$(mktemp -d)",
        f'cp -R "$(dirname "$0")/{model}" "$STATE/{NAME}{Path(model).suffix}"',
        'cd "$STATE" || exit',
        *[f"printf %s {shlex.quote(text)} > {file}" for file, text in (side_files or {}).items()],
        *[
            f'export {variable}="{value}"'
            for variable, value in {**ISOLATED_ENVIRON, **(environ or {})}.items()
        ],
    ]
    if then:
        lines.append(f"(sleep 3; {shlex.join([name, *then])}) &")
    quoted = [f'"{argument}"' if "$" in argument else shlex.quote(argument) for argument in command]
    lines.append(" ".join(["exec", name, *quoted]))
    return "\n".join(lines) + "\n"


def request_sh(server: Mapping[str, Any], operation: Function, input: Any, **options: Any) -> dict[str, str]:
    requests: list[Body] = input if isinstance(input, list) else [input | options]
    key = f' -H "Authorization: Bearer ${server["key_variable"]}"' if "key_variable" in server else ""
    concurrent = operation is client.at_once
    lines = [
        "#!/bin/sh",
        "# curl reads no .curlrc (-q) and uses no proxy, so requests go only to this address.",
    ]
    for request in requests:
        url = server["url"].rstrip("/") + client.endpoint_path(request)
        body = client.http_body(dict(server), request)
        timeout = " --max-time 0.05" if request.get("hangs_up") else ""
        lines += [
            f'curl -q --noproxy "*" -sS -N{timeout} "{url}" -H "Content-Type: application/json"{key} \\',
            f"  -d {shlex.quote(json.dumps(body))}{' &' if concurrent else ''}",
        ]
    if concurrent:
        lines.append("wait")
    return {"request.sh": "\n".join(lines) + "\n"}
