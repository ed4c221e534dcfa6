"""The model's files alone, as a runtime. A fault of the files is reported here and nowhere else."""

from __future__ import annotations

from llm_conformance.adapters.protocol import Adapter


def identify(program: str) -> tuple[str, str]:
    return "1", ""


ADAPTER = Adapter("files", "it is part of llm-conformance", identify=identify)
