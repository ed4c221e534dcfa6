"""Chooses vLLM's parsers for a template: those that its docs name, or else one that parses a sample call."""

from __future__ import annotations

import contextlib
import json
import shlex
from typing import TYPE_CHECKING

from llm_conformance.adapters.errors import Lacks

if TYPE_CHECKING:
    from pathlib import Path

    from llm_conformance.adapters.protocol import Context
    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model


def parser_flags(model: Model, context: Context, sample: Sample) -> tuple[list[str], list[str]]:
    """Returns the server's flags, and notes about them for the report."""
    from llm_conformance.fixtures.call_formats import TOOL_CALL_FORMATS, call_format
    from llm_conformance.fixtures.scripted.files import scripted_folder

    listed_format, folder = call_format(model), scripted_folder(model)
    tool_parser, reasoning_parser = listed_format.vllm_tool_parser, listed_format.vllm_reasoning_parser
    alternatives: list[str] = []
    if not tool_parser:
        matching = context.call(matching_parsers, folder=folder, sample=sample)
        if not matching:
            raise Lacks("tool-call-parser")
        preferred = [other.vllm_tool_parser for other in reversed(TOOL_CALL_FORMATS)]
        tool_parser, *alternatives = sorted(matching, key=lambda name: (*preferred, name).index(name))
        has_think_tags = "<think>" in model.tool_template and "</think>" in model.tool_template
        reasoning_parser = "qwen3" if has_think_tags else ""
    elif not sample["has_tokens"] and not context.call(
        matching_parsers, folder=folder, sample=sample, names=[tool_parser]
    ):
        raise Lacks("markers-as-text", f"vLLM's {tool_parser} parser needs each marker to be a single token")
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", tool_parser, *listed_format.vllm_flags]
    if reasoning_parser:
        flags += ["--reasoning-parser", reasoning_parser]
    note = f"{model.name}: for tool calls, vLLM ran with {shlex.join(flags)}."
    if alternatives:
        note += f" These parsers also parse a simple call: {', '.join(alternatives)}."
    return flags, [note]


def matching_parsers(folder: Path, sample: Sample, names: list[str] | None = None) -> list[str]:
    """The names of vLLM's tool parsers that parse the sample call correctly."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers import get_tokenizer
    from vllm.tool_parsers import ToolParserManager

    tokenizer, found = get_tokenizer(str(folder)), []
    request = ChatCompletionRequest(messages=[], tools=sample["tools"], tool_choice="auto")
    for name in names or ToolParserManager.list_registered():
        with contextlib.suppress(Exception):  # many parsers reject a vocabulary without their markers
            parser = ParserManager.get_parser(name, enable_auto_tools=True)(tokenizer, request.tools)
            *_, [call] = parser.parse(sample["text"], request, enable_auto_tools=True)
            if {"name": call.name, "arguments": json.loads(call.arguments)} == sample["call"]:
                found.append(name)
    return found
