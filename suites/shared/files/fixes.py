"""Builds the edits that correct a fault in a model's files. harness/fix applies them, for --fix."""

from collections.abc import Callable, Iterable
from typing import Any

from llm_conformance.harness.api import Failure
from llm_conformance.suites.shared.files.model_files import ModelFiles

FileEdit = dict[str, Any]
FixBuilder = Callable[[Failure], dict[str, Any] | None]


def fix_from_edits(
    files: ModelFiles, make_edits: Callable[[Failure], Iterable[FileEdit]], assumes: str = ""
) -> FixBuilder:
    """The fix is None if there are no edits, and for a GGUF, which --fix does not rewrite."""

    def build_fix(failure: Failure) -> dict[str, Any] | None:
        edits = [] if files.is_gguf else list(make_edits(failure))
        return {"edits": edits, "assumes": assumes} if edits else None

    return build_fix


def fix_by_setting_value(files: ModelFiles, place: str, value: Any) -> FixBuilder:
    return fix_from_edits(files, lambda _: [{"place": place, "set": value}])


def fix_by_adding_stop_id(files: ModelFiles, places: list[str], ids: list[int]) -> FixBuilder:
    """Adds the first of `ids` to the stop ids at the first of `places`."""
    return fix_from_edits(files, lambda _: [{"place": places[0], "add": ids[0]}] if places and ids else [])


def edits_setting_special_token(files: ModelFiles, places: Iterable[str], id: int | None) -> list[FileEdit]:
    """Sets each place to a token: to its id for a key such as pad_token_id, and otherwise to its text."""
    if id is None or not files.is_token(id):
        return []
    return [
        {
            "place": place,
            **({"set": id} if place.endswith("_id") else {"token": files.vocabulary.token_text(id)}),
        }
        for place in places
    ]


def text_config_key_location(files: ModelFiles, key: str) -> str:
    """Where a setting of the language model belongs in config.json, whether or not it is there now."""
    if isinstance(files.model.config.get("text_config"), dict):
        return f"config.json: text_config.{key}"
    return f"config.json: {key}"
