"""Writes a bundle's evidence.txt: the facts that a person needs to write a bug report."""

import hashlib
import json
import platform
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from llm_conformance.fixtures.assets import MAX_HASHED_BYTES
from llm_conformance.harness.privacy import api_keys_of, path_labels
from llm_conformance.harness.repro import pins, script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.trial_run import ScriptRun
from llm_conformance.reports.redaction import without_keys, without_paths
from llm_conformance.reports.text import printable

T = TypeVar("T")
FILE_NAME = "evidence.txt"
MAX_LINE_LENGTH = 2000
MAX_OUTPUT_LINES = 12


def redact(value: T, case: ReproCase, origins: AssetOrigins) -> T:
    """Bundles are shared, so remove API keys and local paths. Files get the names that the scripts use."""
    labels = path_labels(case.runtime.options)
    labels |= {str(asset.path): origins.label(asset) for asset in origins.all_assets}
    return without_paths(without_keys(value, api_keys_of([case.runtime.adapter])), labels)


def reproduction_status(case: ReproCase, script_run: ScriptRun | None) -> str:
    if script_run is None:
        return "not run, because this is a known failure"
    if script_run.reproduces(case.failure.raised):
        return "yes: repro.py was run once and exited 1"
    return f"NO: {why_not_reproduced(script_run)}"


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
    case: ReproCase, origins: AssetOrigins, versions: dict[str, str], script_run: ScriptRun | None
) -> str:
    finding, runtime, options = case.finding, case.runtime, case.runtime.options
    loaded = case.failure.claim.pipeline.loaded
    instructions = [f"uv run {origins.usage}    (or use python, if the packages are installed)"]
    if runtime.adapter.program:
        instructions.append(
            f"{runtime.adapter.program} is taken from ${script.program_variable(case)} if set, or else PATH"
        )
    if script.served_model_path(case):
        instructions.append(
            f"set ${script.SERVED_MODEL_VARIABLE} to the model path that the server expects in requests"
        )
    if loaded.load.shell:
        instructions.append("request.sh sends the request with curl; serve.sh, if present, starts the server")
    rows = {
        "severity": [finding.severity.value],
        "runtime": [f"{runtime.adapter.name} {runtime.version}"],
        "packages": [f"{name} {version}" for name, version in versions.items()],
        "platform": [f"{platform.platform()}, Python {pins.python_version(runtime)}"],
        "device": [f"{options.device}, {options.dtype}"] if loaded.kind.runs_model else [],
        "model": [case.model.name],
        "revision": [case.model.revision] if case.model.revision else [],
        "stand-ins": [*case.model.notes, *runtime.adapter.notes, *loaded.load.notes],
        "property": [f"{case.property}: {case.rule}"],
        "call": [finding.call] if finding.call else [],
        "operations": finding.ways,
        "diagnosis": finding.narrowed,
        "input": [_as_json(finding.input)],
        "expected": [_as_json(finding.expected)],
        "actual": [_as_json(finding.actual)],
        "tokens": [f"{id} {_as_json(text)}" for id, text in list(finding.pieces.items())[:20]],
        "upstream": [finding.known["upstream"]] if finding.known and finding.known["upstream"] else [],
        "found by": [f"llm-conformance {metadata.version('llm-conformance')}"],
        "to run": instructions,
        "reproduced": [reproduction_status(case, script_run)],
        "output": script_run.output.strip().splitlines()[-MAX_OUTPUT_LINES:] if script_run else [],
        "sha256": list(_file_hash_lines(origins)),
    }
    lines = [
        f"{name if index == 0 else '':12}" + printable(value).replace("\n", "\\n")
        for name, values in redact(rows, case, origins).items()
        for index, value in enumerate(values)
    ]
    return "".join(f"{_truncate(line)}\n" for line in lines)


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
    if size > MAX_HASHED_BYTES:
        return f"not hashed: {size:,} bytes".ljust(64)
    return hashlib.sha256(file.read_bytes()).hexdigest()
