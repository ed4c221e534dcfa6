"""The stock `transformers serve`, with the scripted model."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Lacks, Missing
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched

if TYPE_CHECKING:
    from pathlib import Path

    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model

NEEDS = ("accelerate", "fastapi", "openai", "pydantic", "uvicorn")  # of its `serving` extra


def absent() -> list[str]:
    if importlib.util.find_spec("transformers.cli") is None:
        raise NotImplementedError("openai-server: `transformers serve` is judged from release 5 on")
    return [name for name in NEEDS if importlib.util.find_spec(name) is None]


def has_parser(folder: Path, answer: str) -> bool:
    """Without a `response_template` it goes by the model's type, whatever the chat template's format is."""
    from transformers import AutoConfig, AutoTokenizer
    from transformers.cli.serving.utils import get_response_template

    template = get_response_template(
        AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    )
    calls = template["fields"].get("tool_calls", {}) if template else {}
    opening = re.search(calls.get("open_pattern") or re.escape(calls.get("open", "\0")), answer)
    is_json = calls.get("content") == "json" and not calls.get("content_args")
    return opening is not None and (not is_json or answer[opening.end() :].lstrip().startswith(("{", "[")))


@provides(roles.Server)
def server_of(model: Model, context: Context, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_folder

    if lacking := context.call(absent):
        raise Missing(f"`transformers serve` needs {', '.join(lacking)}: pip install 'transformers[serving]'")
    spelled = parsing["text"] if parsing and "response_template" not in model.tokenizer_config else None
    if spelled and not context.call(has_parser, folder=scripted_folder(model), answer=spelled):
        raise Lacks("tool-call-parser")
    command = ["-m", "transformers.cli.transformers", "serve", NAME, *LOOPBACK, "--device", "cpu"]
    return replace(launched(scripted_folder(model), command), requirements=NEEDS)
