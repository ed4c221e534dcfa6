"""Reads and writes our JSON files, which have a format number and a schema."""

import json
import lzma
import math
import os
import uuid
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import IO, Any

from llm_conformance.reports.errors import UsageError

FILE_FORMAT_VERSION = 1
MAX_JSON_NESTING_DEPTH = (
    64  # levels of nested lists and objects; the JSON parser accepts more than the reports can render
)
MAX_BYTES_BY_FILE_TYPE = {"case": 16 << 20, "reference": 16 << 20, "ledger": 16 << 20, "results": 512 << 20}
# zipfile passes on the errors of each decompressor, and has others for a password or an unknown method.
JSON_AND_ZIP_PARSE_ERRORS = (
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


@cache
def load_json_schema(kind: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name(f"{kind}.schema.json").read_bytes())


def describe_schema_violation(rules: dict[str, Any], value: Any) -> str | None:
    """Where and how a value violates a JSON schema, or None if it is valid."""
    import jsonschema  # imported here, or it would take a tenth of the time of `list`

    problem = jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(rules).iter_errors(value))
    return problem and f"at {problem.json_path}, {problem.message[-200:]}"


def read_json(file: Path, kind: str, member: str | None = None) -> dict[str, Any]:
    """`kind` names the schema. With `member`, the file may be a zip that holds one of that name."""
    try:
        zipped = member is not None and file.suffix == ".zip"
        data = _non_finite_floats_to_strings(
            json.loads(
                _read_zip_member(file, str(member), kind) if zipped else read_with_size_limit(file, kind)
            )
        )
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from error
    except RecursionError as error:
        raise UsageError(
            f"{file} is not a valid {kind} file: it has more than {MAX_JSON_NESTING_DEPTH} levels of nesting."
        ) from error
    except JSON_AND_ZIP_PARSE_ERRORS as error:
        raise UsageError(f"{file} is damaged, or is not a {kind} file: {error}") from error
    found = data.get("format") if isinstance(data, dict) else None
    if isinstance(found, int) and found > FILE_FORMAT_VERSION:
        raise UsageError(
            f"{file} has file format version {found}, but this release reads only version "
            f"{FILE_FORMAT_VERSION}: upgrade llm-conformance."
        )
    if breach := describe_schema_violation(load_json_schema(kind), data):
        raise UsageError(f"{file} is not a valid {kind} file: {breach}")
    return data


def read_with_size_limit(file: Path, kind: str) -> bytes:
    with file.open("rb") as stream:
        return _read_stream_with_size_limit(stream, file.stat().st_size, kind)


def _read_stream_with_size_limit(stream: IO[bytes], size: int, kind: str) -> bytes:
    if size > MAX_BYTES_BY_FILE_TYPE[kind]:
        raise ValueError(
            f"it has {size >> 20:,} MB, and the limit is {MAX_BYTES_BY_FILE_TYPE[kind] >> 20} MB"
        )
    return stream.read(size or MAX_BYTES_BY_FILE_TYPE["case"])  # a pipe has no size


def _read_zip_member(file: Path, member: str, kind: str) -> bytes:
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.filename.rpartition("/")[2] == member:
                with archive.open(entry) as stream:
                    return _read_stream_with_size_limit(stream, entry.file_size, kind)
    raise ValueError(f"the zip contains no {member}")


def to_json(value: Any) -> bytes:
    return json.dumps(_non_finite_floats_to_strings(value), indent=1, allow_nan=False).encode() + b"\n"


def _non_finite_floats_to_strings(value: Any, depth: int = 0) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if depth > MAX_JSON_NESTING_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _non_finite_floats_to_strings(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_non_finite_floats_to_strings(each, depth + 1) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def is_folder(name: str | Path) -> bool:
    """Unlike Path.is_dir, it does not raise on a name that is too long or may not be read."""
    return os.path.isdir(name)  # noqa: PTH112


def is_same_file(first: Path, second: Path) -> bool:
    """Whether both exist and are one file or folder, by whatever names and links."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def write_atomically(file: Path, content: bytes, durable: bool = False) -> None:
    """A reader sees the old content or the new, even after a kill. `durable` also survives a power cut."""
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
