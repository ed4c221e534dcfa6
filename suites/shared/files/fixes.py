"""The edits that mend a fault of the files. harness/fix makes them, and docs/fix.md lists them."""

from collections.abc import Callable, Iterable
from typing import Any

from llm_conformance.harness.api import Failure
from llm_conformance.suites.shared.files.model_files import ModelFiles

Edit = dict[str, Any]
Fix = Callable[[Failure], dict[str, Any] | None]


def fix(files: ModelFiles, edits: Callable[[Failure], Iterable[Edit]], assumes: str = "") -> Fix:
    """There is none if there are no edits, or for a GGUF, which is no small file."""

    def made(failure: Failure) -> dict[str, Any] | None:
        found = [] if files.gguf else list(edits(failure))
        return {"edits": found, "assumes": assumes} if found else None

    return made


def setting(files: ModelFiles, place: str, value: Any, assumes: str = "") -> Fix:
    return fix(files, lambda _: [{"place": place, "set": value}], assumes)


def stopping_on(files: ModelFiles, places: list[str], ids: list[int]) -> Fix:
    """The first of the ids joins the stop set at the first of the places."""
    return fix(files, lambda _: [{"place": place, "add": id} for place in places[:1] for id in ids[:1]])


def naming(files: ModelFiles, places: Iterable[str], id: int | None) -> list[Edit]:
    """Puts a token at each place: as its id, or as its text."""
    if id is None or not files.is_token(id):
        return []
    return [
        {"place": place, **({"set": id} if place.endswith("_id") else {"token": files.vocabulary.show(id)})}
        for place in places
    ]


def in_config(files: ModelFiles, keys: str) -> str:
    """Where a setting of the language model belongs, be it there or not."""
    return f"config.json: {'text_config.' * isinstance(files.model.config.get('text_config'), dict)}{keys}"
