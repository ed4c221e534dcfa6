"""Renders a chat template in Jinja's sandbox, with the same settings and helpers as transformers."""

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
from llm_conformance.fixtures.formats.folder import read_chat_template_from_json
from llm_conformance.fixtures.formats.gguf_file import metadata
from llm_conformance.fixtures.formats.messages import with_content_parts

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Conversation, Messages

MAX_PROMPT_LENGTH = 1 << 22  # characters


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> Any:
    return jinja_environment().from_string(source)


def jinja_environment() -> Any:
    from jinja2.exceptions import TemplateError
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """{% generation %} marks the assistant's text for training, and does not change the output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    # Jinja's sandbox does not limit memory. ValueError means that a lower limit is already set.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(
        raise_exception=raise_exception, strftime_now=lambda format: datetime.now().strftime(format)
    )
    return jinja


@operation(roles.Files.render)
def render(
    path: Path, messages: Messages, /, template: str, tokens: dict[str, str], prompt: bool, **variables: Any
) -> str:
    """Renders `template`. `prompt` is add_generation_prompt, and `tokens` holds bos_token and the like.

    Two of the variables are options. `parts` passes each message's content as a list of parts.
    `marks` is a pair of strings to write before and after each {% generation %} block.
    """
    if marks := variables.pop("marks", None):
        opening, closing = marks
        template = re.sub(
            r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}",
            lambda tag: f"{{%{tag[1]} if true %}}{closing if tag[2] else opening}{{% endif {tag[3]}%}}",
            template,
        )
    template_messages = with_content_parts(messages) if variables.pop("parts", False) else messages
    text = compile_template(template).render(
        {"tools": None, "documents": None, **tokens, **variables},
        messages=template_messages,
        add_generation_prompt=prompt,
    )
    if len(text) > MAX_PROMPT_LENGTH:
        raise ValueError(f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_LENGTH:,}")
    return text


@operation(roles.Files.template, when=is_folder)
def saved_template(folder: Path, template_location: str) -> Any:
    """The chat template saved at `template_location`, which is a .jinja file or a key in a JSON file."""
    if not template_location.endswith(".jinja"):
        return read_chat_template_from_json(template_location, functools.partial(setting, folder))
    directory = folder / "additional_chat_templates" if "/" in template_location else folder
    file = directory / Path(template_location).name
    return file.read_text(encoding="utf-8") if file.exists() else None


@operation(roles.Files.template, when=is_gguf)
def gguf_template(file: Path, metadata_key: str) -> Any:
    """The chat template under the GGUF metadata key `metadata_key`."""
    return metadata(file).get(metadata_key)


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
    """Renders the template saved at `place`. `tokens` maps bos_token and the like to their places."""
    template = saved_template(folder, place)
    texts = {name: text for name, token_place in tokens.items() if (text := setting(folder, token_place))}
    return render(folder, messages, template, texts, prompt, **variables) if template else None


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
    """Renders the GGUF's chat template. `tokens` maps bos_token and the like to their metadata keys."""
    values = metadata(file)
    texts = {name: values["tokenizer.ggml.tokens"][values[key]] for name, key in tokens.items()}
    return render(file, messages, values[place], texts, prompt, **variables) if values.get(place) else None


@operation(roles.Files.conversation)
def render_conversation(path: Path, request: Conversation, /, chat: Any, **options: Any) -> str:
    """Renders a chat with tools, using the rendering operation `chat`."""
    return chat(path, request["messages"], tools=request["tools"] or None, **options, **request["switches"])


@operation(roles.Files.variables)
def variables_of(path: Path, template: str) -> list[str]:
    """The names of the variables that a chat template reads."""
    from jinja2.meta import find_undeclared_variables

    return sorted(find_undeclared_variables(jinja_environment().parse(template)))


@operation(roles.Files.turns)
def prompts_of_two_turns(path: Path, messages: Messages, /, chat: Any, **options: Any) -> list[str]:
    """The prompt without the last two messages, and the prompt with them."""
    return [chat(path, messages[:-2], **options), chat(path, messages, **options)]


@operation(roles.Files.unknown)
def markers_without_an_id(path: Path, prompt: str, markers: list[str], find: Any) -> list[str]:
    """The markers, such as <|im_end|>, that are in the prompt but not in the vocabulary."""
    return [marker for marker in markers if marker in prompt and find(path, marker) is None]
