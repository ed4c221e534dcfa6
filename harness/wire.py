"""JSON lines between the harness and a worker, with functions, paths, arrays and exceptions added."""

from __future__ import annotations

import base64
import importlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Raised:
    """What a call gave instead of a value."""

    type: str  # an exception's class, or one of FATAL
    message: str
    blame: str = "runtime"  # or "adapter", or "unsupported" where the adapter declined

    FATAL = ("crash", "hang")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def dumps(message: Any) -> bytes:
    return json.dumps(message, default=_encode, separators=(",", ":")).encode() + b"\n"


def loads(line: bytes | bytearray) -> Any:
    return json.loads(line, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, Raised):
        return {"$raised": [value.type, value.message, value.blame]}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if inspect.isfunction(value):
        return {"$function": [value.__module__, value.__name__]}
    if type(value).__name__ == "ndarray":
        return {"$array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an operation returned a {type(value).__name__}, which is not JSON or a numpy array")


def _decode(value: dict[str, Any]) -> Any:
    if "$raised" in value:
        return Raised(*value["$raised"])
    if "$path" in value:
        return Path(value["$path"])
    if "$function" in value:
        module, name = value["$function"]
        return getattr(importlib.import_module(module), name)
    if "$array" in value:
        import numpy

        dtype, shape, data = value["$array"]
        return numpy.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return value
