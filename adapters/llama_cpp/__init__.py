"""llama.cpp, through a llama-server that the worker starts."""

from __future__ import annotations

import re
from pathlib import Path

from llm_conformance.adapters.llama_cpp.server import output_of
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.shared import client


def identify(program: str) -> tuple[str, ...]:
    """It prints "version: 9222 (3c585b3)", or "version: 0.4.1-dev (build 10991, commit 930e2fa59)"."""
    printed = output_of(program, "--version")
    semantic = re.findall(r"version: v?(\d+\.\d+\.\d+(?:-dev|-rc\.?\d+)?)", printed)[:1]
    builds = re.findall(r"(?:version: (?=\d+(?![\d.]))|\(build )(\d+)", printed)[:1]
    # A build without git history calls itself build 0 or 1. conda-forge's are such, and have a record.
    records = Path(program).resolve().parents[1].glob("conda-meta/llama.cpp-[0-9]*.json")
    packaged = [record.name.split("-")[1] for record in records]
    versions = [*packaged, *(build for build in builds if int(build) > 1), *semantic] or builds
    if not versions:
        raise ValueError(f"{program} --version does not name a build of llama.cpp")
    first, *others = dict.fromkeys(versions)
    return first, program, *others


ADAPTER = Adapter(
    "llama.cpp",
    "llm-conformance install llama.cpp  (or put llama-server on PATH, or give --llama-server)",
    program="llama-server",
    identify=identify,
    environ={"GGML_NO_BACKTRACE": "1"},  # or each abort spends seconds in a debugger
    borrows=(client,),
    gaps=Path(__file__).with_name("gaps.toml"),
)
