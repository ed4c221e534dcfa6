"""Renders a chat template in Jinja's sandbox, with the conventions that templates are written for."""

from __future__ import annotations

import functools
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from llm_conformance.adapters.protocol import operation


@functools.cache
def compile_template(source: str) -> Any:
    from jinja2.exceptions import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise TemplateError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return jinja.from_string(source)


@operation("files.render")
def render(
    folder: Path, messages: list[dict[str, str]], template: str, tokens: dict[str, str], prompt: bool
) -> str:
    return compile_template(template).render(messages=messages, add_generation_prompt=prompt, **tokens)
