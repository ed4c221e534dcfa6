"""llama.cpp, through a llama-server that the worker starts."""

from __future__ import annotations

import re
from pathlib import Path

from llm_conformance.adapters import ports
from llm_conformance.adapters.llama_cpp.server import program_output
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.shared import client


def identify(program: str) -> tuple[str, ...]:
    """Return the version, the path, and any other version numbers of this llama-server.

    It prints "version: 9222 (3c585b3)" or "version: 0.4.1-dev (build 10991, commit 930e2fa59)".
    """
    output = program_output(program, "--version")
    semantic_versions = re.findall(r"version: v?(\d+\.\d+\.\d+(?:-dev|-rc\.?\d+)?)", output)[:1]
    builds = re.findall(r"(?:version: (?=\d+(?![\d.]))|\(build )(\d+)", output)[:1]
    # A build without git history reports build 0 or 1. conda-forge's do, but conda records their version.
    conda_records = Path(program).resolve().parents[1].glob("conda-meta/llama.cpp-[0-9]*.json")
    conda_versions = [record.name.split("-")[1] for record in conda_records]
    versions = [*conda_versions, *(build for build in builds if int(build) > 1), *semantic_versions] or builds
    if not versions:
        raise ValueError(f"the output of `{program} --version` contains no llama.cpp build number or version")
    first, *others = dict.fromkeys(versions)
    return first, program, *others


ADAPTER = Adapter(
    "llama.cpp",
    "llm-conformance install llama.cpp  (or put llama-server on PATH, or give --llama-server)",
    program="llama-server",
    converter="convert_hf_to_gguf.py",
    identify=identify,
    environ={"GGML_NO_BACKTRACE": "1"},  # otherwise each abort spends seconds in a debugger
    borrows=(client, ports),
    gaps=Path(__file__).with_name("gaps.toml"),
)
