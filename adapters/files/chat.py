"""Renders a chat template in Jinja's sandbox, with the conventions that templates are written for."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import resource
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.folder import is_folder, setting
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import template_at
from llm_conformance.fixtures.formats.gguf_file import metadata
from llm_conformance.fixtures.formats.messages import in_parts

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Conversation,
        Messages,
    )

LONGEST_PROMPT = 1 << 22


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> Any:
    return environment().from_string(source)


def environment() -> Any:
    from jinja2.exceptions import TemplateError
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """{% generation %} marks the assistant's text for training, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> None:
        raise TemplateError(message)

    with contextlib.suppress(ValueError):  # the sandbox limits no memory; a lower limit stays
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return jinja


@operation(roles.Files.render)
def render(
    path: Path, messages: Messages, /, template: str, tokens: dict[str, str], prompt: bool, **variables: Any
) -> str:
    """With the variable `parts`, each content is given as a list of parts. With `marks`, the two of them
    stand around each {% generation %} block.
    """
    if marks := variables.pop("marks", None):
        template = re.sub(
            r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}",
            lambda tag: f"{{%{tag[1]} if true %}}{marks[bool(tag[2])]}{{% endif {tag[3]}%}}",
            template,
        )
    given = in_parts(messages) if variables.pop("parts", False) else messages
    text = compile_template(template).render(
        {"tools": None, "documents": None, **tokens, **variables},
        messages=given,
        add_generation_prompt=prompt,
    )
    if len(text) > LONGEST_PROMPT:
        raise ValueError(f"the prompt has {len(text):,} characters, and the limit is {LONGEST_PROMPT:,}")
    return text


@operation(roles.Files.template, when=is_folder)
def saved_template(folder: Path, place: str) -> Any:
    if not place.endswith(".jinja"):
        return template_at(place, functools.partial(setting, folder))
    file = folder / ("additional_chat_templates" * ("/" in place)) / Path(place).name
    return file.read_text(encoding="utf-8") if file.exists() else None


@operation(roles.Files.template, when=is_gguf)
def gguf_template(file: Path, place: str) -> Any:
    return metadata(file).get(place)


@operation(roles.Files.chat, when=is_folder)
def render_saved(
    folder: Path,
    messages: Messages,
    /,
    place: str,
    tokens: dict[str, str],
    prompt: bool = True,
    **variables: Any,
) -> str | None:
    """`place` is where the template is saved, and `tokens` where each of its variables is."""
    template = saved_template(folder, place)
    values = {name: text for name, at in tokens.items() if (text := setting(folder, at))}
    return render(folder, messages, template, values, prompt, **variables) if template else None


@operation(roles.Files.chat, when=is_gguf)
def render_gguf(
    file: Path,
    messages: Messages,
    /,
    place: str,
    tokens: dict[str, str],
    prompt: bool = True,
    **variables: Any,
) -> str | None:
    values = metadata(file)
    texts = {name: values["tokenizer.ggml.tokens"][values[key]] for name, key in tokens.items()}
    return render(file, messages, values[place], texts, prompt, **variables) if values.get(place) else None


@operation(roles.Files.conversation)
def render_conversation(path: Path, request: Conversation, /, chat: Any, **where: Any) -> str:
    return chat(path, request["messages"], tools=request["tools"] or None, **where, **request["switches"])


@operation(roles.Files.variables)
def variables_of(path: Path, template: str) -> list[str]:
    from jinja2.meta import find_undeclared_variables

    return sorted(find_undeclared_variables(environment().parse(template)))


@operation(roles.Files.turns)
def prompts_of_two_turns(path: Path, messages: Messages, /, chat: Any, **where: Any) -> list[str]:
    """The prompt before the last answer, and the one after it."""
    return [chat(path, messages[:-2], **where), chat(path, messages, **where)]


@operation(roles.Files.unknown)
def markers_without_an_id(path: Path, prompt: str, markers: list[str], find: Any) -> list[str]:
    return [marker for marker in markers if marker in prompt and find(path, marker) is None]
