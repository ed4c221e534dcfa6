"""Reads and writes our JSON files, which have a format number and a schema."""

import json
import math
import os
import uuid
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from llm_conformance.harness.errors import UsageError

FORMAT = 1


@cache
def schema(kind: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name(f"{kind}.schema.json").read_bytes())


def read_json(file: Path, kind: str, member: str | None = None) -> dict[str, Any]:
    """`kind` names the schema. With `member`, the file may be a zip that holds one of that name."""
    import jsonschema  # here, since `list` would spend a tenth of its time on it

    try:
        data = json.loads(_from_zip(file, member) if member and file.suffix == ".zip" else file.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from error
    except (ValueError, RecursionError, zipfile.BadZipFile) as error:
        raise UsageError(f"{file} is damaged, or is no {kind} file: {error}") from error
    found = data.get("format") if isinstance(data, dict) else None
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(
            f"{file} has format {found}, and this release reads {FORMAT}: upgrade llm-conformance."
        )
    if problem := jsonschema.exceptions.best_match(
        jsonschema.Draft202012Validator(schema(kind)).iter_errors(data)
    ):
        raise UsageError(f"{file} is no {kind} file: at {problem.json_path}, {problem.message[-200:]}")
    return data


def _from_zip(file: Path, member: str) -> bytes:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.rpartition("/")[2] == member:
                return archive.read(name)
    raise ValueError(f"it holds no {member}")


def to_json(value: Any) -> bytes:
    return json.dumps(_finite(value), indent=1, allow_nan=False).encode() + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_atomically(file: Path, content: bytes, durable: bool = False) -> None:
    """A reader, or the run after a kill, finds the old content or the new. `durable` covers a power cut."""
    scratch = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.tmp")
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with scratch.open("xb") as stream:
            stream.write(content)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)
