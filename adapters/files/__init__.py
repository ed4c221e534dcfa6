"""The `files` runtime, which reads a model's files without loading the model.

A fault in the files themselves is reported under this runtime only. Stored findings identify an operation
by its function's name and its keyword arguments, so renaming either one invalidates users' baselines.
"""

from __future__ import annotations

from pathlib import Path

from llm_conformance.adapters.protocol import Adapter


def identify(program: str) -> tuple[str, str]:
    return "1", ""


ADAPTER = Adapter(
    "files", "it is part of llm-conformance", identify=identify, gaps=Path(__file__).with_name("gaps.toml")
)
