"""Loads a model as the path of its folder or GGUF, and reads the settings in a folder's JSON files.

A *place* is the location of a setting: "config.json: text_config.eos_token_id" in a folder, or a metadata
key in a GGUF. Operations take a place and not its value, so a repro script passes once the file is fixed.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.fixtures.formats.config import flattened_config, only_in_rope_parameters
from llm_conformance.fixtures.formats.folder import nested_value, read_json

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Files)
def select_model_path(
    model: Model, context: Context, gguf: bool = False, base: bool = False, assembled: bool = False
) -> Load:
    """The model's folder, or its GGUF if it has no folder. `roles.Files` describes the parameters."""
    from llm_conformance.fixtures.conversions.from_gguf import tokenizer_folder

    selected: Model | None = model
    if base:
        selected = model.base
    elif gguf:
        selected = model.conversion
    asset = selected and (tokenizer_folder(selected) if assembled else selected.folder or selected.gguf)
    if asset is None:
        raise Unsupported(f"{(selected or model).name} has no files")
    return Load(load, {"path": asset})


def load(path: Path) -> Path:
    return path


def is_folder(path: Path) -> bool:
    return path.is_dir()


@operation(roles.Files.setting, when=is_folder)
def setting(folder: Path, place: str) -> Any:
    """The value at a place such as "config.json: eos_token_id", or None if it is missing."""
    name, _, keys = place.partition(": ")
    return nested_value(read_json(folder / Path(name).name), keys)


@operation(roles.Files.encoding, when=is_folder)
def encoding(folder: Path, name: str) -> str:
    """The text encoding of a file, detected from its first bytes."""
    with (folder / Path(name).name).open("rb") as stream:
        return json.detect_encoding(stream.read(4))


@operation(roles.Files.ids)
def ids_at(path: Path, places: list[str], read: Any) -> list[Any]:
    """The ids at several places, as one flat list. Each place holds an id, a list of ids, or nothing."""
    values = [read(path, place) for place in places]
    return [id for value in values if value is not None for id in (value if type(value) is list else [value])]


@operation(roles.Files.stated, when=is_folder)
def stated_in_config(folder: Path, name: str) -> Any:
    """A value in config.json, such as rope_theta, whichever of its alternative keys holds it."""
    return flattened_config(read_json(folder / "config.json")).get(name)


@operation(roles.Files.respelled, when=is_folder)
def only_in_new_spelling(folder: Path, name: str) -> dict[str, Any]:
    """The RoPE settings that a config has only in rope_parameters, which older loaders ignore."""
    return only_in_rope_parameters(read_json(folder / Path(name).name))


@operation(roles.Files.saved, when=is_folder)
def files_named(folder: Path, patterns: list[str]) -> list[str]:
    return [file.name for file in sorted(folder.iterdir()) if any(map(file.match, patterns))]
