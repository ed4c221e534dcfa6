"""The model's files alone, as a runtime. A fault of the files is reported here and nowhere else."""

from __future__ import annotations

from pathlib import Path

from llm_conformance.adapters.protocol import Adapter


def identify(program: str) -> tuple[str, str]:
    return "1", ""


ADAPTER = Adapter(
    "files", "it is part of llm-conformance", identify=identify, gaps=Path(__file__).with_name("gaps.toml")
)
