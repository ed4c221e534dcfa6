"""Ollama's OpenAI-protocol endpoints, tested with our GGUF and with Ollama's own import of the folder."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Adapter, Context, Load, provides
from llm_conformance.adapters.shared import client
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import launched

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model

ENVIRON = {
    "OLLAMA_HOST": "127.0.0.1:$PORT",
    "OLLAMA_MODELS": "$STATE/models",
    "OLLAMA_NO_CLOUD": "1",
    "OLLAMA_NUM_PARALLEL": "4",  # by default Ollama queues concurrent requests
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"), "-1"),
}


def identify(program: str) -> tuple[str, ...]:
    # `ollama --version` first asks a running server for its version. Nothing can listen on port 0.
    environ = os.environ | {"OLLAMA_HOST": "127.0.0.1:0"}
    done = subprocess.run(
        [program, "--version"], env=environ, capture_output=True, errors="replace", timeout=60
    )
    for version in re.findall(r"version is (\d\S*)", done.stdout + done.stderr):
        return version, program
    raise ValueError(f"{program} --version did not print an Ollama version")


ADAPTER = Adapter(
    "ollama",
    "llm-conformance install ollama  (or put ollama on PATH, or pass --ollama)",
    program="ollama",
    identify=identify,
    borrows=(client,),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
)


def can_import_for_cpu(version: str) -> bool:
    """Ollama removed its own engines in 0.30, and its converter to GGUF in a later release."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [0, 30]


@provides(roles.Server)
def provide_server(
    model: Model, context: Context, imported: bool = False, parsing: Sample | None = None
) -> Load:
    from llm_conformance.fixtures.call_formats import call_format
    from llm_conformance.fixtures.scripted.files import scripted_folder, scripted_gguf

    if imported and not can_import_for_cpu(context.version):
        raise Unsupported(
            "Ollama's import of a folder is tested only before 0.30, since current releases run it in MLX"
        )
    # No environment variable hides Metal. With num_gpu 0, the scheduler gives the model no GPU of any kind.
    lines = [f"FROM ./{NAME}{'' if imported else '.gguf'}", "PARAMETER num_thread 1", "PARAMETER num_gpu 0"]
    if parsing:
        if not (names := call_format(model).ollama_renderer_and_parser):
            raise Unsupported("no Ollama RENDERER and PARSER are known for this template's tool-call format")
        lines += [f"{key} {name}" for key, name in zip(("RENDERER", "PARSER"), names, strict=True)]
    notes = (
        [f"{model.name}: for tool calls, Ollama's Modelfile had {' and '.join(lines[-2:])}."]
        if parsing
        else []
    )
    load = launched(
        scripted_folder(model) if imported else scripted_gguf(model),
        ["serve"],
        *notes,
        concurrency=4,
        program=context.program,
        environ=ENVIRON,
        side_files={"Modelfile": "\n".join(lines) + "\n"},
        then=["create", NAME],
    )
    return replace(load, variant="imported" if imported else "")
