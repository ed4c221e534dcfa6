"""The protocol between the harness and a worker: JSON lines, plus functions, paths, arrays and exceptions.

Those four types are encoded as objects with the key TYPE_TAG_KEY. Messages also carry untrusted values from
models, cases and ledgers, which must never be decoded as one of them. So that key is random in each run, and
is never written to a file.
"""

from __future__ import annotations

import base64
import importlib
import inspect
import json
import secrets
from pathlib import Path
from typing import Any

from llm_conformance.adapters.errors import Raised

TYPE_TAG_KEY = secrets.token_hex(16)  # a worker replaces this with the harness's value


def dumps(message: Any) -> bytes:
    return json.dumps(message, default=_encode_non_json_value, separators=(",", ":")).encode() + b"\n"


def loads(line: bytes | bytearray) -> Any:
    return json.loads(line, object_hook=_decode_tagged_value)


def _encode_non_json_value(value: Any) -> Any:
    if isinstance(value, Raised):
        return {TYPE_TAG_KEY: ["raised", value.type, value.message, value.blame, value.raised_in_function]}
    if isinstance(value, Path):
        return {TYPE_TAG_KEY: ["path", str(value)]}
    if inspect.isfunction(value):
        return {TYPE_TAG_KEY: ["function", value.__module__, value.__name__]}
    if type(value).__name__ == "ndarray":
        return {
            TYPE_TAG_KEY: ["array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]
        }
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"an adapter function returned a {type(value).__name__}, which is not JSON or a numpy array and so "
        "cannot be sent from the worker process"
    )


def _decode_tagged_value(value: dict[str, Any]) -> Any:
    if TYPE_TAG_KEY not in value:
        return value
    kind, *parts = value[TYPE_TAG_KEY]
    if kind == "raised":
        return Raised(*parts)
    if kind == "path":
        return Path(*parts)
    if kind == "function":
        return getattr(importlib.import_module(parts[0]), parts[1])
    import numpy

    dtype, shape, data = parts
    return numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape)
