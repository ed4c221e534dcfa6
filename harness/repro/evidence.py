"""Writes a bundle's evidence.txt: the facts that a person needs to write a bug report."""

import hashlib
import json
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from llm_conformance.fixtures.assets import MAX_FILE_BYTES_TO_HASH
from llm_conformance.fixtures.conversions.public_model import HUB_ID
from llm_conformance.harness.privacy import api_keys_of, local_path_replacements
from llm_conformance.harness.repro import make_model, pins, script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.trial_run import ScriptRun
from llm_conformance.reports.redaction import redact_api_keys, redact_local_paths
from llm_conformance.reports.results import Status
from llm_conformance.reports.text import escape_unprintable

T = TypeVar("T")
FILE_NAME = "evidence.txt"
MAX_LINE_LENGTH = 2000
MAX_OUTPUT_LINES = 12


@dataclass(frozen=True)
class TerminalCommands:
    """What the evidence of a server's fault starts with: the commands that show it in a terminal."""

    origins: AssetOrigins  # of the model that they use
    start: str
    requests: list[str]
    comments: tuple[str, ...]
    public_values: tuple[Any, Any] | None  # (expected, actual), if they use the public model


def redact(value: T, case: ReproCase, origins: AssetOrigins) -> T:
    """Bundles are shared, so remove API keys and local paths. Files get the names that the scripts use."""
    labels = local_path_replacements(case.runtime.options)
    labels |= {str(asset.path): origins.label(asset) for asset in origins.all_assets}
    return redact_local_paths(redact_api_keys(value, api_keys_of([case.runtime.adapter])), labels)


def reproduction_status(case: ReproCase, script_run: ScriptRun | None, moved: bool) -> list[str]:
    """Says what was run: the runtime always, the public model for a moved finding, and perhaps the script."""
    lines = ["yes: this failure occurred in the run that wrote this bundle"]
    if moved:
        lines.append(f"the same build of the runtime also showed it on {HUB_ID}, with the requests above")
    if script_run is None:
        reason = {Status.WARN: "this is a warning", Status.KNOWN: "this is a known fault"}.get(
            case.finding.status, "requests to this server may cost money"
        )
        return [*lines, f"repro.py was written from that case but not run, since {reason}"]
    if script_run.reproduces(case.failure.raised):
        return [*lines, "repro.py was then run once, showed it too, and exited 1"]
    return [
        f"NO: {why_not_reproduced(script_run)}",
        "the failure did occur in the run that wrote this bundle",
    ]


def why_not_reproduced(script_run: ScriptRun) -> str:
    if script_run.status is None:
        return "repro.py was run once and timed out, so it did not confirm the failure."
    if script_run.status == 0:
        return "repro.py was run once and exited 0, so the failure may depend on earlier calls or on chance."
    if script_run.status == 1:
        detail = script_run.uncaught_exception or "see its output in evidence.txt"
        return f"repro.py could not run, or failed differently from the original failure: {detail}"
    return f"repro.py could not run (exit status {script_run.status}), so it did not confirm the failure."


def evidence_text(
    case: ReproCase,
    origins: AssetOrigins,
    versions: dict[str, str],
    script_run: ScriptRun | None,
    terminal_commands: TerminalCommands | None = None,
) -> str:
    finding, runtime, options = case.finding, case.runtime, case.runtime.options
    loaded = case.failure.claim.pipeline.loaded
    script_origins, moved = (
        terminal_commands.origins if terminal_commands else origins,
        bool(terminal_commands and terminal_commands.public_values),
    )
    instructions = [f"uv run {script_origins.usage}    (or use python, if the packages are installed)"]
    if runtime.adapter.program:
        instructions.append(
            f"{runtime.adapter.program} is taken from ${script.program_variable(case)} if set, or else PATH"
        )
    if script.served_model_path(case):
        instructions.append(
            f"set ${script.SERVED_MODEL_VARIABLE} to the model path that the server expects in requests"
        )
    if terminal_commands:
        instructions.append("request.sh sends the request with curl; serve.sh, if present, starts the server")
    values = {"expected": [_as_json(finding.expected)], "actual": [_as_json(finding.actual)]}
    rows = {
        **(_terminal_command_rows(terminal_commands, values) if terminal_commands else {}),
        "severity": [finding.severity.value],
        "runtime": [f"{runtime.adapter.name} {runtime.version}"],
        "packages": [f"{name} {version}" for name, version in versions.items()],
        "platform": [f"{platform.platform()}, Python {pins.python_version(runtime)}"],
        "device": [f"{options.device}, {options.dtype}"] if loaded.kind.runs_model else [],
        "model": [
            f"{HUB_ID}; first found on {case.model.name}, as case.json records" if moved else case.model.name
        ],
        "revision": [case.model.revision] if case.model.revision and not moved else [],
        "stand-ins": [*runtime.adapter.notes]
        if moved
        else [*case.model.notes, *runtime.adapter.notes, *loaded.load.notes],
        "property": [f"{case.property}: {case.rule}"],
        "call": [finding.call] if finding.call else [],
        "operations": finding.ways,
        "diagnosis": [] if moved else finding.narrowed,
        "input": [] if moved else [_as_json(finding.input)],
        **({} if terminal_commands else values),
        "tokens": []
        if moved
        else [f"{id} {_as_json(text)}" for id, text in list(finding.pieces.items())[:20]],
        "upstream": [finding.known["upstream"]] if finding.known and finding.known["upstream"] else [],
        "found by": [f"llm-conformance {metadata.version('llm-conformance')}"],
        "to run": instructions,
        "reproduced": reproduction_status(case, script_run, moved),
        "output": _last_lines(script_run.output, is_server=bool(terminal_commands)) if script_run else [],
        "sha256": list(_file_hash_lines(script_origins)),
    }
    lines = [
        f"{name if index == 0 else '':12}" + escape_unprintable(value).replace("\n", "\\n")
        for name, values in redact(rows, case, origins).items()
        for index, value in enumerate(values)
    ]
    return "".join(f"{_truncate(line)}\n" for line in lines)


def _terminal_command_rows(
    terminal_commands: TerminalCommands, values: dict[str, list[str]]
) -> dict[str, list[str]]:
    if terminal_commands.public_values:
        expected, actual = terminal_commands.public_values
        values = {"expected": [_as_json(expected)], "actual": [_as_json(actual)]}
    build = [f"uv run {terminal_commands.origins.usage.replace(script.FILE_NAME, make_model.FILE_NAME)}"]
    return {
        "build": build if terminal_commands.origins.built_by_script else [],
        "start": [terminal_commands.start] if terminal_commands.start else [],
        "request": [*(f"# {comment}" for comment in terminal_commands.comments), *terminal_commands.requests],
        **values,
    }


def _last_lines(output: str, is_server: bool) -> list[str]:
    """Of the tracebacks in a server's log, only the exceptions are kept, so that the first one fits too."""
    lines = output.strip().splitlines()
    if is_server:
        lines = [line for line in lines if line and not line.startswith((" ", "---", "Traceback"))]
    return lines[-MAX_OUTPUT_LINES:]


def _truncate(line: str) -> str:
    return f"{line[:MAX_LINE_LENGTH]} ..." if len(line) > MAX_LINE_LENGTH else line


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _file_hash_lines(origins: AssetOrigins) -> Iterator[str]:
    for asset in origins.all_assets:
        label, path = origins.label(asset), asset.path
        files = {f"{label}/{f.name}": f for f in sorted(path.iterdir())} if path.is_dir() else {label: path}
        for name, file in files.items():
            if file.is_file() and not file.name.startswith("."):
                status = file.stat()
                yield f"{_sha256(file, status.st_size, status.st_mtime_ns)}  {name}"


@cache
def _sha256(file: Path, size: int, modified_ns: int) -> str:
    """`modified_ns` is only a part of the cache key."""
    if size > MAX_FILE_BYTES_TO_HASH:
        return f"not hashed: {size:,} bytes".ljust(64)
    return hashlib.sha256(file.read_bytes()).hexdigest()
