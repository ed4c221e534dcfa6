"""Ollama, through its OpenAI-protocol routes: with our GGUF, and with its own import of the folder."""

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
    "OLLAMA_NUM_PARALLEL": "4",  # by default it queues requests that come together
    **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "-1"),
}


def identify(program: str) -> tuple[str, ...]:
    """It would ask a running server for that one's version first. Nothing can listen on port 0."""
    environ = os.environ | {"OLLAMA_HOST": "127.0.0.1:0"}
    done = subprocess.run(
        [program, "--version"], env=environ, capture_output=True, errors="replace", timeout=60
    )
    for version in re.findall(r"version is (\d\S*)", done.stdout + done.stderr):
        return version, program
    raise ValueError(f"{program} --version does not name a release of Ollama")


ADAPTER = Adapter(
    "ollama",
    "llm-conformance install ollama  (or put ollama on PATH, or give --ollama)",
    program="ollama",
    identify=identify,
    borrows=(client,),
    gaps=Path(__file__).with_name("gaps.toml"),
    on_demand=True,
)


@provides(roles.Server)
def server_of(model: Model, context: Context, imported: bool = False, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.call_formats import call_format
    from llm_conformance.fixtures.scripted.files import scripted_folder, scripted_gguf

    lines = [f"FROM ./{NAME}{'' if imported else '.gguf'}", "PARAMETER num_thread 1"]
    if parsing:
        if not (names := call_format(model).ollama):
            raise Unsupported("we know no RENDERER and PARSER of Ollama's for this template's tool calls")
        lines += [f"{key} {name}" for key, name in zip(("RENDERER", "PARSER"), names, strict=True)]
    load = launched(
        scripted_folder(model) if imported else scripted_gguf(model),
        ["serve"],
        program=context.program,
        environ=ENVIRON,
        side_files={"Modelfile": "\n".join(lines) + "\n"},
        then=["create", NAME],
    )
    return replace(load, variant="imported" * imported)
