"""The unmodified `transformers serve`, serving the scripted model."""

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

SERVING_PACKAGES = ("accelerate", "fastapi", "openai", "pydantic", "uvicorn")  # transformers[serving]


def missing_serving_packages() -> list[str]:
    if importlib.util.find_spec("transformers.cli") is None:
        raise NotImplementedError(
            "openai-server: `transformers serve` is tested only in transformers 5 and later"
        )
    return [name for name in SERVING_PACKAGES if importlib.util.find_spec(name) is None]


def has_tool_parser(folder: Path, call_text: str) -> bool:
    """Whether the server's parser recognizes `call_text` as a tool call.

    Without a `response_template`, it picks a parser by model type, whatever format the chat template uses.
    """
    from transformers import AutoConfig, AutoTokenizer
    from transformers.cli.serving.utils import get_response_template

    template = get_response_template(
        AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    )
    calls = template["fields"].get("tool_calls", {}) if template else {}
    opening = re.search(calls.get("open_pattern") or re.escape(calls.get("open", "\0")), call_text)
    is_json = calls.get("content") == "json" and not calls.get("content_args")
    return opening is not None and (not is_json or call_text[opening.end() :].lstrip().startswith(("{", "[")))


@provides(roles.Server)
def provide_server(model: Model, context: Context, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.scripted.files import scripted_folder

    if missing := context.call(missing_serving_packages):
        raise Missing(f"`transformers serve` needs {', '.join(missing)}: pip install 'transformers[serving]'")
    call_text = parsing["text"] if parsing and "response_template" not in model.tokenizer_config else None
    if call_text and not context.call(has_tool_parser, folder=scripted_folder(model), call_text=call_text):
        raise Lacks("tool-call-parser")
    command = ["-m", "transformers.cli.transformers", "serve", NAME, *LOOPBACK, "--device", "cpu"]
    load = launched(scripted_folder(model), command, hidden_packages=["torchao"])
    return replace(load, requirements=SERVING_PACKAGES)
