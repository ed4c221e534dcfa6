"""A bundle's evidence sheet: facts for a person to write a report from, and no prose."""

import hashlib
import json
import platform
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from llm_conformance.fixtures.assets import HASHED_BYTES
from llm_conformance.harness.privacy import keys_of, path_labels
from llm_conformance.harness.repro import pins, script
from llm_conformance.harness.repro.case import Case
from llm_conformance.harness.repro.origins import Origins
from llm_conformance.harness.repro.trial_run import Outcome
from llm_conformance.reports.redaction import without_keys, without_paths
from llm_conformance.reports.text import printable

T = TypeVar("T")
NAME = "evidence.txt"
LONGEST_VALUE = 2000
OUTPUT_LINES = 12


def redacted(value: T, case: Case, origins: Origins) -> T:
    """A bundle is sent to strangers. Its files are called as its scripts call them."""
    labels = path_labels(case.runtime.options)
    labels |= {str(asset.path): origins.label(asset) for asset in origins.every}
    return without_paths(without_keys(value, keys_of([case.runtime.adapter])), labels)


def verdict(case: Case, outcome: Outcome | None) -> str:
    if outcome is None:
        return "not run: the failure is a known one"
    if outcome.shows(case.failure.raised):
        return "yes: repro.py was run once and exited 1"
    return {
        1: f"NO: repro.py could not run, or failed in another way: {outcome.uncaught or 'see its output'}",
        0: "NO: repro.py was run once and exited 0, so the failure may depend on earlier calls or on chance",
        None: "NO: repro.py was run once and did not finish in time",
    }.get(outcome.status, f"NO: repro.py could not run (status {outcome.status})")


def sheet(case: Case, origins: Origins, versions: dict[str, str], outcome: Outcome | None) -> str:
    finding, runtime, options = case.finding, case.runtime, case.runtime.options
    loaded = case.failure.claim.pipeline.loaded
    how = [f"uv run {origins.usage}    (or python, where the packages are installed)"]
    if runtime.adapter.program:
        how.append(f"{runtime.adapter.program} comes from PATH, or from ${script.program_variable(case)}")
    if script.served_path(case):
        how.append(f"set ${script.SERVED_MODEL} to the path by which the server knows its model")
    if loaded.load.shell:
        how.append("request.sh has the request as curl, and any serve.sh starts the server for it")
    rows = {
        "runtime": [f"{runtime.adapter.name} {runtime.version}"],
        "packages": [f"{name} {version}" for name, version in versions.items()],
        "platform": [f"{platform.platform()}, Python {pins.python_version(runtime)}"],
        "device": [f"{options.device}, {options.dtype}"] * loaded.kind.runs_model,
        "model": [case.model.name, *[f"at revision {each}" for each in [case.model.revision] if each]],
        "stand-ins": [*case.model.notes, *runtime.adapter.notes, *loaded.load.notes],
        "property": [f"{case.property}: {case.rule}"],
        "call": [finding.call] * bool(finding.call),
        "operations": finding.ways,
        "narrowed": finding.narrowed,
        "input": [_value(finding.input)],
        "expected": [_value(finding.expected)],
        "actual": [_value(finding.actual)],
        "tokens": [f"{id} {_value(text)}" for id, text in list(finding.pieces.items())[:20]],
        "upstream": [finding.known["upstream"]] if finding.known and finding.known["upstream"] else [],
        "found by": [f"llm-conformance {metadata.version('llm-conformance')}"],
        "to run": how,
        "reproduced": [verdict(case, outcome)],
        "output": outcome.output.strip().splitlines()[-OUTPUT_LINES:] if outcome else [],
        "sha256": list(_hashes(origins)),
    }
    lines = [
        f"{name if index == 0 else '':12}" + printable(value).replace("\n", "\\n")
        for name, values in redacted(rows, case, origins).items()
        for index, value in enumerate(values)
    ]
    return "".join(f"{line[:LONGEST_VALUE]}{' ...' * (len(line) > LONGEST_VALUE)}\n" for line in lines)


def _value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _hashes(origins: Origins) -> Iterator[str]:
    for asset in origins.every:
        label, path = origins.label(asset), asset.path
        files = {f"{label}/{f.name}": f for f in sorted(path.iterdir())} if path.is_dir() else {label: path}
        for name, file in files.items():
            if file.is_file() and not file.name.startswith("."):
                status = file.stat()
                yield f"{_hash(file, status.st_size, status.st_mtime_ns)}  {name}"


@cache
def _hash(file: Path, size: int, changed: int) -> str:
    if size > HASHED_BYTES:
        return f"not hashed: {size:,} bytes".ljust(64)
    return hashlib.sha256(file.read_bytes()).hexdigest()
