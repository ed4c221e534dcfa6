"""What the `files` runtime loads, which is the path of a folder or a GGUF, and a folder's settings.

A *place* names a setting: "config.json: text_config.eos_token_id" in a folder, a key in a GGUF.
Operations read places afresh, so that a repro script passes once the file is mended.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.fixtures.formats.config import only_in_rope_parameters, stated
from llm_conformance.fixtures.formats.folder import look_up, read_json

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model


@provides(roles.Files)
def files_of(
    model: Model, context: Context, gguf: bool = False, base: bool = False, assembled: bool = False
) -> Load:
    """The folder if there is one. With `gguf`, the user's conversion of it."""
    from llm_conformance.fixtures.conversions.from_gguf import tokenizer_folder

    side = model.base if base else model.conversion if gguf else model
    asset = side and (tokenizer_folder(side) if assembled else side.folder or side.gguf)
    if asset is None:
        raise Unsupported(f"{(side or model).name} has no files")
    return Load(load, {"path": asset})


def load(path: Path) -> Path:
    return path


def is_folder(path: Path) -> bool:
    return path.is_dir()


@operation(roles.Files.setting, when=is_folder)
def setting(folder: Path, place: str) -> Any:
    name, _, keys = place.partition(": ")
    return look_up(read_json(folder / Path(name).name), keys)


@operation(roles.Files.encoding, when=is_folder)
def encoding(folder: Path, name: str) -> str:
    with (folder / Path(name).name).open("rb") as stream:
        return json.detect_encoding(stream.read(4))


@operation(roles.Files.ids)
def ids_at(path: Path, places: list[str], read: Any) -> list[Any]:
    """The values at several places in one list, be each an id, a list of ids, or absent."""
    values = [read(path, place) for place in places]
    return [id for value in values if value is not None for id in (value if type(value) is list else [value])]


@operation(roles.Files.stated, when=is_folder)
def stated_in_config(folder: Path, name: str) -> Any:
    return stated(read_json(folder / "config.json")).get(name)


@operation(roles.Files.respelled, when=is_folder)
def only_in_new_spelling(folder: Path, name: str) -> dict[str, Any]:
    return only_in_rope_parameters(read_json(folder / Path(name).name))


@operation(roles.Files.saved, when=is_folder)
def files_named(folder: Path, patterns: list[str]) -> list[str]:
    return [file.name for file in sorted(folder.iterdir()) if any(map(file.match, patterns))]
