"""Writes the repro bundle of a finding."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from llm_conformance.fixtures.assets import BuiltFolder, UserFiles
from llm_conformance.harness.privacy import api_keys_of
from llm_conformance.harness.repro import ScriptError, evidence, script, stored
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.make_model import make_model
from llm_conformance.harness.repro.minimal_setup import with_minimal_setup
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.server import writer
from llm_conformance.harness.repro.server.exchange import ServerCase, server_case
from llm_conformance.harness.repro.server.public import Moved, on_public_model
from llm_conformance.harness.repro.trial_run import ScriptRun, run_script
from llm_conformance.harness.repro.writers import write_script
from llm_conformance.harness.workers.supervisor import LOAD_TIMEOUT_SECONDS
from llm_conformance.reports.formats import to_json, write_atomically
from llm_conformance.reports.redaction import redact_api_keys
from llm_conformance.reports.results import Status

BUNDLES_FOLDER = "repro"


@dataclass(frozen=True)
class _Version:
    """One way of showing a finding."""

    script: script.Script
    origins: AssetOrigins
    needs_weights: bool  # whether make_model.py downloads a hub model's checkpoint
    terminal_commands: evidence.TerminalCommands | None = None


def write_bundle(case: ReproCase, out: Path) -> str | None:
    """Returns the bundle's folder relative to `out`, and records in the finding whether it reproduced."""
    try:
        return _write_files(case, out)
    except (ScriptError, OSError) as error:
        case.finding.repro_note = f"No repro script could be written: {error}"
    except Exception as error:  # a bug here must not lose the finding
        case.finding.repro_note = (
            f"No repro script was written, because of a bug in llm-conformance: {error!r}"
        )
    return None


def _write_files(case: ReproCase, out: Path) -> str:
    case = with_minimal_setup(case)
    finding, origins = case.finding, script.asset_origins_of(case)
    summary = " ".join(filter(None, [finding.description, *finding.narrowed]))
    for version in _versions(case, origins, evidence.redact(summary, case, origins)):
        files = _script_files(case, version)
        arguments = version.origins.arguments
        finding.repro_arguments = [str(asset.path) for asset in arguments if isinstance(asset, UserFiles)]
        # Requests to a real model may cost money, and these would be outside the run's budget.
        is_run = finding.status is Status.FAIL and not case.failure.claim.pipeline.loaded.load.deployment
        script_run = _run_repro(case, version.origins, files) if is_run else None
        if script_run is None or script_run.reproduces(case.failure.raised):
            break
    if script_run:
        finding.reproduced = script_run.reproduces(case.failure.raised)
        finding.repro_note = "" if finding.reproduced else evidence.why_not_reproduced(script_run)
    files[stored.FILE_NAME] = to_json(_stored_case(case, origins).to_json())
    text = evidence.evidence_text(
        case, origins, version.script.versions, script_run, version.terminal_commands
    )
    files[evidence.FILE_NAME] = text.encode()

    name = _bundle_name(case, origins)
    for relative, content in files.items():
        write_atomically(out / BUNDLES_FOLDER / name / relative, content)
    write_atomically(out / BUNDLES_FOLDER / f"{name}.zip", _zip_archive(name, files))
    return f"{BUNDLES_FOLDER}/{name}"


def _versions(case: ReproCase, origins: AssetOrigins, summary: str) -> Iterator[_Version]:
    """The scripts that could show the finding, best first."""
    if (original := server_case(case)) is None:
        repro = (
            writer.invalid_json_script(case, origins, summary)
            or writer.native_script(case, origins, summary)
            or write_script(case, origins, summary)
        )
        yield _Version(repro, origins, case.runtime.options.real_weights)
        return
    if moved := on_public_model(case, original):
        public_origins = AssetOrigins([moved.case.server["model"]], takes_arguments=False)
        # A new finding's summary quotes the scripted model.
        public_summary = summary if case.finding.known else f"{moved.summary} {case.rule}"
        if public_script := writer.openai_script(case, moved.case, public_origins, public_summary):
            yield _server_version(case, moved.case, public_script, public_origins, moved)
    repro = writer.openai_script(case, original, origins, summary) or write_script(case, origins, summary)
    yield _server_version(case, original, repro, origins)


def _server_version(
    case: ReproCase,
    served: ServerCase,
    repro: script.Script,
    origins: AssetOrigins,
    moved: Moved | None = None,
) -> _Version:
    commands = writer.shell_commands(case, served, origins)
    files = repro.files | writer.side_files(served) | commands.files(bool(origins.built_by_script))
    public_values = moved.shown if moved else None
    terminal_commands = evidence.TerminalCommands(
        origins, commands.start, commands.requests, served.comments, public_values
    )
    return _Version(replace(repro, files=files), origins, moved is not None, terminal_commands)


def _script_files(case: ReproCase, version: _Version) -> dict[str, bytes]:
    origins, repro = version.origins, version.script
    files = {}
    if repro.reads_bundled_model:
        files = {name: file.read_bytes() for name, file in origins.bundled_files().items()}
    if origins.built_by_script:
        builder_files = make_model(origins, version.needs_weights)
        for name, content in builder_files.items():
            if repro.files.get(name, content) != content:
                raise ScriptError(f"repro.py and make_model.py need different data files named {name}")
        files |= builder_files
    # An expected value may be another response from the server, and so may contain its API key.
    for name, content in repro.files.items():
        files[name] = content if name.endswith(".npy") else _remove_api_keys(content, case)
    return files


def _remove_api_keys(content: bytes, case: ReproCase) -> bytes:
    return redact_api_keys(content.decode(), api_keys_of([case.runtime.adapter])).encode()


def _stored_case(case: ReproCase, origins: AssetOrigins) -> stored.StoredCase:
    """The redacted case. Its model, GGUF, base and source keep the names that `replay` needs to find them."""
    record = stored.StoredCase.from_case(case)
    public = evidence.redact(record, case, origins)
    return replace(public, model=record.model, gguf=record.gguf, base=record.base, source=record.source)


def _run_repro(case: ReproCase, origins: AssetOrigins, files: dict[str, bytes]) -> ScriptRun:
    environment = case.runtime.environment
    environ = {script.program_variable(case): str(environment.program)} if environment.program else {}
    if path := script.served_model_path(case):
        environ[script.SERVED_MODEL_VARIABLE] = path
    arguments = [str(asset.path) for asset in origins.arguments]
    return run_script(
        files, environment.python, arguments, environ, LOAD_TIMEOUT_SECONDS + script.timeout_of(case)
    )


def _bundle_name(case: ReproCase, origins: AssetOrigins) -> str:
    """Unique to the finding and the same in every run, so that the bundles of several runs can be merged."""
    finding, runtime = case.finding, case.runtime
    built = [asset.digest for asset in origins.all_assets if isinstance(asset, BuiltFolder)]
    key = [case.model.name, built, runtime.options.dtype, finding.claim, finding.ways[0], finding.input]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:8]
    return re.sub(r"[^\w.-]", "_", f"{runtime.adapter.name}-{runtime.version}-{case.property}-{digest}")


def _zip_archive(folder: str, files: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            weights = name.endswith((".safetensors", ".gguf"))  # random floats do not compress
            archive.writestr(
                f"{folder}/{name}", content, zipfile.ZIP_STORED if weights else zipfile.ZIP_DEFLATED
            )
    return buffer.getvalue()
