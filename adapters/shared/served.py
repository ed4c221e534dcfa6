"""What a server's adapter provides: the launch, and for bundles the same launch and request in the shell."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import Function, Load
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import NAME, PRIVATE, launch

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body
    from llm_conformance.fixtures.assets import Asset

LOOPBACK = ("--host", "127.0.0.1", "--port", "$PORT")
NOTE = "Servers ran the scripted model: the real tokenizer and template, on weights whose answer we choose."


def launched(model: Asset, command: Sequence[str], *notes: str, **arguments: Any) -> Load:
    """The further arguments are those of `started`."""
    arguments = {"model": model, "command": list(command), **arguments}
    return Load(launch, arguments, (NOTE, *notes), memoize=True, shell=_shell)


def _shell(arguments: Mapping[str, Any], operation: Function, input: Any, **options: Any) -> dict[str, str]:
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
    """All of it is our own text, in which a $ is meant for the shell."""
    name = program.name if program else "python"
    lines = [
        "#!/bin/sh",
        "# Starts the server. Run make_model.py first, with the arguments that repro.py takes.",
        "PORT=${PORT:-8000} STATE=$(mktemp -d)",
        f'cp -R "$(dirname "$0")/{model}" "$STATE/{NAME}{Path(model).suffix}"',
        'cd "$STATE" || exit',
        *[f"printf %s {shlex.quote(text)} > {file}" for file, text in (side_files or {}).items()],
        *[f'export {variable}="{value}"' for variable, value in {**PRIVATE, **(environ or {})}.items()],
        *[f"(sleep 3; {shlex.join([name, *then])}) &"] * bool(then),
        " ".join(["exec", name, *(f'"{each}"' if "$" in each else shlex.quote(each) for each in command)]),
    ]
    return "\n".join(lines) + "\n"


def request_sh(server: Mapping[str, Any], operation: Function, input: Any, **options: Any) -> dict[str, str]:
    requests: list[Body] = input if isinstance(input, list) else [input | options]
    key = f' -H "Authorization: Bearer ${server["key_variable"]}"' if "key_variable" in server else ""
    concurrent = operation is client.at_once
    lines = [
        "#!/bin/sh",
        "# It reads no .curlrc (-q) and uses no proxy, so requests go to this address alone.",
    ]
    for request in requests:
        url, body = server["url"].rstrip("/") + client.path_of(request), client.body_of(dict(server), request)
        leaves = " --max-time 0.05" if request.get("hangs_up") else ""
        lines += [
            f'curl -q --noproxy "*" -sS -N{leaves} "{url}" -H "Content-Type: application/json"{key} \\',
            f"  -d {shlex.quote(json.dumps(body))}{' &' if concurrent else ''}",
        ]
    if concurrent:
        lines.append("wait")
    return {"request.sh": "\n".join(lines) + "\n"}
