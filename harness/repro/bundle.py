"""Writes the repro bundle of a finding."""

import hashlib
import io
import json
import re
import shlex
import zipfile
from dataclasses import replace
from pathlib import Path

from llm_conformance.fixtures.assets import Asset, Built, Theirs
from llm_conformance.harness.privacy import keys_of
from llm_conformance.harness.repro import NoScript, evidence, script, stored
from llm_conformance.harness.repro.case import Case
from llm_conformance.harness.repro.make_model import make_model
from llm_conformance.harness.repro.origins import Origins
from llm_conformance.harness.repro.trial_run import Outcome, run_script
from llm_conformance.harness.workers.supervisor import LOAD_SECONDS
from llm_conformance.reports.formats import to_json, write_atomically
from llm_conformance.reports.redaction import without_keys
from llm_conformance.reports.results import Status

FOLDER = "repro"


def write_bundle(case: Case, out: Path) -> str | None:
    """Return the bundle's folder, relative to `out`, and tell the finding how its script fared."""
    try:
        return _write(case, out)
    except (NoScript, OSError) as error:
        case.finding.repro_note = f"There is no bundle: {error}"
    except Exception as error:  # a fault of ours here must not cost the finding
        case.finding.repro_note = f"There is no bundle, through a bug in llm-conformance: {error!r}"
    return None


def _write(case: Case, out: Path) -> str:
    finding, origins = case.finding, script.origins_of(case)
    summary = " ".join(filter(None, [finding.words, *finding.narrowed]))
    repro = script.repro_script(case, origins, evidence.redacted(summary, case, origins))
    files = {name: file.read_bytes() for name, file in origins.riding_files().items()}
    if origins.made:
        recipe = make_model(origins, case.runtime.options.real_weights)
        if clash := [name for name in recipe if repro.files.get(name, recipe[name]) != recipe[name]]:
            raise NoScript(f"both scripts have a value named {clash[0]}")
        files |= recipe
    # An expected value may be another answer of the server, and so hold its key.
    for name, content in (repro.files | _shell_files(case, origins)).items():
        files[name] = content if name.endswith(".npy") else _without_key(content, case)

    finding.repro_arguments = [str(a.path) for a in origins.arguments if isinstance(a, Theirs)]
    outcome = _try_out(case, origins, files) if finding.status is Status.FAIL else None
    if outcome:
        finding.reproduced = outcome.shows(case.failure.raised)
        finding.repro_note = "" if finding.reproduced else f"Reproduced: {evidence.verdict(case, outcome)}"
    files[stored.NAME] = to_json(_stored_case(case, origins).to_json())
    files[evidence.NAME] = evidence.sheet(case, origins, repro.versions, outcome).encode()

    name = _name(case, origins)
    for relative, content in files.items():
        write_atomically(out / FOLDER / name / relative, content)
    write_atomically(out / FOLDER / f"{name}.zip", _zipped(name, files))
    return f"{FOLDER}/{name}"


def _without_key(content: bytes, case: Case) -> bytes:
    return without_keys(content.decode(), keys_of([case.runtime.adapter])).encode()


def _stored_case(case: Case, origins: Origins) -> stored.StoredCase:
    """Its model, GGUF and base keep the names by which a replay finds them."""
    record = stored.StoredCase.of(case)
    public = evidence.redacted(record, case, origins)
    return replace(public, model=record.model, gguf=record.gguf, base=record.base)


def _shell_files(case: Case, origins: Origins) -> dict[str, bytes]:
    pipeline = case.failure.claim.pipeline
    if not (pipeline.steps and (load := pipeline.loaded.load).shell):
        return {}
    arguments = {
        name: origins.label(value) if isinstance(value, Asset) else value
        for name, value in load.arguments.items()
    }
    first = pipeline.steps[0]
    written = load.shell(arguments, first.function, pipeline.prepared(case.failure.input), **first.options)
    if path := script.served_path(case):  # as a JSON string, within the shell's single quotes
        default = re.sub(r"[^\w.-]", "_", Path(path).name)
        quoted, variable = shlex.quote(json.dumps(path))[1:-1], f'"${{{script.SERVED_MODEL}:-{default}}}"'
        written = {name: text.replace(quoted, f"\"'{variable}'\"") for name, text in written.items()}
    return {name: text.encode() for name, text in written.items()}


def _try_out(case: Case, origins: Origins, files: dict[str, bytes]) -> Outcome:
    environment = case.runtime.environment
    environ = {script.program_variable(case): str(environment.program)} if environment.program else {}
    if path := script.served_path(case):
        environ[script.SERVED_MODEL] = path
    arguments = [str(asset.path) for asset in origins.arguments]
    return run_script(files, environment.python, arguments, environ, LOAD_SECONDS + script.patience(case))


def _name(case: Case, origins: Origins) -> str:
    """The same for the same finding in any run, and different for any other, so that runs can merge."""
    finding, runtime = case.finding, case.runtime
    built = [asset.digest for asset in origins.every if isinstance(asset, Built)]
    key = [case.model.name, built, runtime.options.dtype, finding.claim, finding.ways[0], finding.input]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:8]
    return re.sub(r"[^\w.-]", "_", f"{runtime.adapter.name}-{runtime.version}-{case.property}-{digest}")


def _zipped(folder: str, files: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            weights = name.endswith((".safetensors", ".gguf"))  # random floats do not compress
            archive.writestr(
                f"{folder}/{name}", content, zipfile.ZIP_STORED if weights else zipfile.ZIP_DEFLATED
            )
    return buffer.getvalue()
