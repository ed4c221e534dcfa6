"""The unmodified mlx_lm.server, serving the scripted model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.mlx_lm.tokenizer import load_tokenizer_wrapper
from llm_conformance.adapters.protocol import Context, Load, provides
from llm_conformance.adapters.shared.launcher import NAME
from llm_conformance.adapters.shared.served import LOOPBACK, launched

if TYPE_CHECKING:
    from pathlib import Path

    from llm_conformance.adapters.values import Sample
    from llm_conformance.fixtures.model import Model


@provides(roles.Server)
def provide_server(model: Model, context: Context, parsing: Sample | None = None) -> Load:
    from llm_conformance.fixtures.call_formats import call_format
    from llm_conformance.fixtures.scripted.files import scripted_folder

    folder = scripted_folder(model)
    if parsing and not (call_format(model).mlx_lm_has_parser or context.call(has_tool_parser, folder=folder)):
        raise Lacks("tool-call-parser")
    return launched(
        folder,
        ["-m", "mlx_lm", "server", "--model", NAME, *LOOPBACK],
        hidden_packages=["torch"],
        concurrency=16,
    )


def has_tool_parser(folder: Path) -> bool:
    return bool(getattr(load_tokenizer_wrapper(folder), "has_tool_calling", False))
