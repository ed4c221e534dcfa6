"""Assembles repro.py, serve.sh and request.sh for a finding on a server."""

import ast
import contextlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llm_conformance.adapters.http_protocols import PROTOCOLS, protocol_name_of
from llm_conformance.harness.repro import imports, script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.header import script_header
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.server import native
from llm_conformance.harness.repro.server.exchange import ServerCase
from llm_conformance.harness.repro.server.openai import NoTemplate, RequestWriter, curl_commands
from llm_conformance.harness.repro.server.start import (
    Start,
    external_server,
    launched_server,
    several_servers,
)
from llm_conformance.harness.repro.trial_run import server_error_pattern

STANDARD_MODULES = (
    *("atexit", "concurrent.futures", "contextlib", "http.client", "json", "os", "pathlib", "re", "shutil"),
    *("socket", "subprocess", "sys", "tempfile", "time"),
)
# The templates' own variables. A function or value that is copied into the script gets another name.
TEMPLATE_NAMES = (
    *("model", "send", "start", "port", "folder", "environ", "server", "headers", "key", "pool"),
    *("futures", "response", "text", "choice", "message", "call", "calls", "events", "chunks", "choices"),
    *("pieces", "reasons", "items", "parts", "blocks", "prompt", "usage", "client", "reply"),
)


@dataclass(frozen=True)
class ShellCommands:
    """The same requests for a terminal, to be run in the bundle's folder."""

    start: str = ""
    requests: list[str] = field(default_factory=list)

    def files(self, builds_model: bool) -> dict[str, bytes]:
        files = {"request.sh": "".join(f"{command}\n" for command in self.requests)} if self.requests else {}
        if self.start:
            comment = "  # run make_model.py first" if builds_model else ""
            *steps, server = ['cd "$(dirname "$0")"', *self.start.split(" && ")]
            files["serve.sh"] = " && ".join([*steps, f"exec {server}{comment}\n"])
        return {name: text.encode() for name, text in files.items()}


def shell_commands(case: ReproCase, server_case: ServerCase, origins: AssetOrigins) -> ShellCommands:
    start = _start(case, server_case, origins)
    return ShellCommands(start.shell_command, curl_commands(case, server_case, start))


def side_files(server_case: ServerCase) -> dict[str, bytes]:
    """What the server reads besides the model."""
    return {name: text.encode() for name, text in (server_case.server.get("side_files") or {}).items()}


def openai_script(
    case: ReproCase, server_case: ServerCase, origins: AssetOrigins, summary: str
) -> script.Script | None:
    """None if no template fits."""
    if server_case.raised and not server_error_pattern(server_case.raised):
        return None
    start, draft = _start(case, server_case, origins), _new_draft(origins)
    draft.new_variable("request")
    with contextlib.suppress(NoTemplate):
        return _assemble(case, summary, draft, start.lines, RequestWriter(server_case, start, draft).lines())
    return None


def invalid_json_script(case: ReproCase, origins: AssetOrigins, summary: str) -> script.Script | None:
    """None unless the finding is a status for invalid JSON, from a server that we started."""
    failure, pipeline = case.failure, case.failure.claim.pipeline
    server = getattr(pipeline.loaded.load, "server", None)
    if failure.claim.label != "invalid JSON" or failure.raised or not server or "url" in server:
        return None
    path = f"/v1{PROTOCOLS[failure.input].path}"
    lines = [
        'connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)',
        f"""connection.request("POST", "{path}", '{{"model": "a"', {{"Content-Type": "application/json"}})""",
        "actual = connection.getresponse().status",
        'print("expected: a 4xx")',
        'print("actual:  ", actual)',
        "sys.exit(0 if 400 <= actual < 500 else 1)",
    ]
    return _assemble(case, summary, _new_draft(origins), launched_server(case, server, origins).lines, lines)


def native_script(case: ReproCase, origins: AssetOrigins, summary: str) -> script.Script | None:
    """For a server's own endpoints. None if no template fits."""
    failure, pipelines = case.failure, script.pipelines_of(case)
    loaded = pipelines[0].loaded
    server = getattr(loaded.load, "server", None)
    if not server or loaded.kind.is_server or pipelines[-1].loaded is not loaded:
        return None
    if failure.raised and not server_error_pattern(failure.raised):
        return None
    draft = _new_draft(origins)
    if not (template := getattr(loaded.load, "template", None)):
        start = launched_server(case, server, origins, takes_port=True)
        return _assemble(case, summary, draft, start.lines, native.operation_lines(case, draft))
    relation = failure.claim.relation
    options: dict[str, Any] = relation.keywords if isinstance(relation, partial) else {}
    if failure.raised or len(pipelines) > 1:
        return None
    input = pipelines[0].prepare_input(failure.input)
    if not (
        lines := template(pipelines[0].steps[0].function, input, failure.actual, failure.expected, options)
    ):
        return None
    return _assemble(case, summary, draft, several_servers(case, server, origins), lines)


def _start(case: ReproCase, server_case: ServerCase, origins: AssetOrigins) -> Start:
    server = server_case.server
    if "url" not in server:
        return launched_server(case, server, origins)
    return external_server(case, server, "messages" in map(protocol_name_of, server_case.tested.requests))


def _new_draft(origins: AssetOrigins) -> ScriptDraft:
    draft = ScriptDraft(origins, weights=False)
    for name in TEMPLATE_NAMES:
        draft.new_variable(name)
    return draft


def _assemble(
    case: ReproCase, summary: str, draft: ScriptDraft, start: list[str], main: list[str]
) -> script.Script:
    head, tail = "\n".join(start), "\n".join([*draft.setup, *main])
    if draft.data and "HERE =" not in head:
        head = f"HERE = pathlib.Path(__file__).resolve().parent\n{head}"
    copied_imports, definitions = native.copied_definitions(draft.namespace.source(""), used_by=tail)
    body = "\n\n".join([head, *definitions, tail])
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    standard = [module for module in STANDARD_MODULES if module.partition(".")[0] in used]
    others = [line for line in copied_imports if line.removeprefix("import ") not in standard]
    source = "\n".join([f"import {', '.join(standard)}", *others, "", body, ""])
    packages = imports.imported_packages(source)
    header, versions = script_header(case, summary, draft.origins.usage, packages)
    return script.Script({script.FILE_NAME: f"{header}\n{source}".encode(), **draft.data}, versions)
