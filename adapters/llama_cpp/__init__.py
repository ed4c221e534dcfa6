"""llama.cpp, through a llama-server that the worker starts."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from llm_conformance.adapters.protocol import Adapter


def identify(program: str) -> tuple[str, str]:
    # conda-forge builds without git history, so its binaries all call themselves build 1.
    for record in Path(program).resolve().parents[1].glob("conda-meta/llama.cpp-[0-9]*.json"):
        return record.name.split("-")[1], program
    answer = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    found = re.search(r"version: (?:\S+ \(build )?(\d+)", answer.stderr + answer.stdout)
    if found is None:
        raise ValueError(f"{program} --version does not name a build of llama.cpp")
    return found[1], program


ADAPTER = Adapter(
    "llama.cpp",
    "llm-conformance install llama.cpp  (or put llama-server on PATH, or give --llama-server)",
    program="llama-server",
    identify=identify,
    environ={"GGML_NO_BACKTRACE": "1"},  # or each abort spends seconds in a debugger
)
