"""Chooses vLLM's parsers for a template: those that its docs name, or else those that read a sample."""

from __future__ import annotations

import contextlib
import json
import shlex
from functools import partial
from typing import TYPE_CHECKING

from llm_conformance.adapters.errors import Lacks

if TYPE_CHECKING:
    from pathlib import Path

    from llm_conformance.adapters.protocol import Context
    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model


def parser_flags(model: Model, context: Context, sample: Sample) -> tuple[list[str], list[str]]:
    """The server's flags, and what a report says of them."""
    from llm_conformance.fixtures.call_formats import FORMATS, call_format
    from llm_conformance.fixtures.scripted.files import scripted_folder

    known, others = call_format(model), ""
    tools, reasoning = known.vllm, known.vllm_reasoning
    reading = partial(context.call, parsers_that_read, folder=scripted_folder(model), sample=sample)
    if tools and not sample["has_tokens"] and not reading(names=[tools]):
        raise Lacks("markers-as-text", f"its parser {tools} needs a token for each marker")
    if not tools:
        usual = [each.vllm for each in reversed(FORMATS)]
        if not (fitting := reading()):
            raise Lacks("tool-call-parser")
        tools, *rest = sorted(fitting, key=lambda name: (*usual, name).index(name))
        reasoning = "qwen3" * ("</think>" in model.tool_template and "<think>" in model.tool_template)
        others = f" The plainest call also survives {', '.join(rest)}." * bool(rest)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", tools, *known.vllm_flags]
    flags += ["--reasoning-parser", reasoning] * bool(reasoning)
    return flags, [f"{model.name}: for tools, vLLM ran with {shlex.join(flags)}.{others}"]


def parsers_that_read(folder: Path, sample: Sample, names: list[str] | None = None) -> list[str]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers import get_tokenizer
    from vllm.tool_parsers import ToolParserManager

    tokenizer, found = get_tokenizer(str(folder)), []
    request = ChatCompletionRequest(messages=[], tools=sample["tools"], tool_choice="auto")
    for name in names or ToolParserManager.list_registered():
        with contextlib.suppress(Exception):  # many refuse a vocabulary that lacks their markers
            parser = ParserManager.get_parser(name, enable_auto_tools=True)(tokenizer, request.tools)
            *_, [call] = parser.parse(sample["text"], request, enable_auto_tools=True)
            if {"name": call.name, "arguments": json.loads(call.arguments)} == sample["call"]:
                found.append(name)
    return found
