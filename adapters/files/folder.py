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
from llm_conformance.fixtures.formats.folder import read_json, value_at_dotted_path

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Files)
def select_model_path(
    model: Model,
    context: Context,
    gguf: bool = False,
    base: bool = False,
    source: bool = False,
    assembled: bool = False,
) -> Load:
    """The model's folder, or its GGUF if it has no folder. `roles.Files` describes the parameters."""
    from llm_conformance.fixtures.conversions.from_gguf import tokenizer_folder

    selected: Model | None = model
    if base:
        selected = model.base
    elif source:
        selected = model.source
    elif gguf:
        selected = model.conversion
    asset = selected and (tokenizer_folder(selected) if assembled else selected.folder or selected.gguf)
    if asset is None:
        raise Unsupported(f"{(selected or model).name} has no files")
    return Load(load_model_path, {"path": asset})


def load_model_path(path: Path) -> Path:
    return path


def is_folder(path: Path) -> bool:
    return path.is_dir()


@operation(roles.Files.setting, when=is_folder)
def setting(folder: Path, json_file_and_key: str) -> Any:
    """The value at a place such as "config.json: eos_token_id", or None if it is missing."""
    name, _, keys = json_file_and_key.partition(": ")
    return value_at_dotted_path(read_json(folder / Path(name).name), keys)


@operation(roles.Files.encoding, when=is_folder)
def encoding(folder: Path, file_name: str) -> str:
    """The text encoding of a file, detected from its first bytes."""
    with (folder / Path(file_name).name).open("rb") as stream:
        return json.detect_encoding(stream.read(4))


@operation(roles.Files.ids)
def ids_at(path: Path, setting_locations: list[str], read: Any) -> list[Any]:
    """The ids at several places, as one flat list. Each place holds an id, a list of ids, or nothing."""
    values = [read(path, place) for place in setting_locations]
    return [id for value in values if value is not None for id in (value if type(value) is list else [value])]


@operation(roles.Files.stated, when=is_folder)
def stated_in_config(folder: Path, config_key: str) -> Any:
    """A value in config.json, such as rope_theta, whichever of its alternative keys holds it."""
    return flattened_config(read_json(folder / "config.json")).get(config_key)


@operation(roles.Files.respelled, when=is_folder)
def only_in_new_spelling(folder: Path, config_file_name: str) -> dict[str, Any]:
    """The RoPE settings that a config has only in rope_parameters, which older loaders ignore."""
    return only_in_rope_parameters(read_json(folder / Path(config_file_name).name))


@operation(roles.Files.saved, when=is_folder)
def files_named(folder: Path, patterns: list[str]) -> list[str]:
    """The names of the folder's files that match any of the glob patterns."""
    return [file.name for file in sorted(folder.iterdir()) if any(map(file.match, patterns))]
