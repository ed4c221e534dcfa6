"""The subject of the `files` runtime."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters.protocol import Context, Load, Unsupported, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides("files")
def files_of(model: Model, context: Context) -> Load:
    if model.folder is None:
        raise Unsupported(f"{model.name} has no files")
    return Load(load, {"folder": model.folder})


def load(folder: Path) -> Path:
    return folder
