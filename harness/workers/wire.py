"""The protocol between the harness and a worker: JSON lines, plus functions, paths, arrays and exceptions.

Those four types are encoded as objects with the key TAG. Messages also carry untrusted values from models,
cases and ledgers, which must never be decoded as one of them. So TAG is random in each run, and is never
written to a file.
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

TAG = secrets.token_hex(16)  # a worker replaces this with the harness's value


def dumps(message: Any) -> bytes:
    return json.dumps(message, default=_encode, separators=(",", ":")).encode() + b"\n"


def loads(line: bytes | bytearray) -> Any:
    return json.loads(line, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, Raised):
        return {TAG: ["raised", value.type, value.message, value.blame, value.place]}
    if isinstance(value, Path):
        return {TAG: ["path", str(value)]}
    if inspect.isfunction(value):
        return {TAG: ["function", value.__module__, value.__name__]}
    if type(value).__name__ == "ndarray":
        return {TAG: ["array", value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an operation returned a {type(value).__name__}, which is not JSON or a numpy array")


def _decode(value: dict[str, Any]) -> Any:
    if TAG not in value:
        return value
    kind, *parts = value[TAG]
    if kind == "raised":
        return Raised(*parts)
    if kind == "path":
        return Path(*parts)
    if kind == "function":
        return getattr(importlib.import_module(parts[0]), parts[1])
    import numpy

    dtype, shape, data = parts
    return numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape)
