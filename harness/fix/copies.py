"""Corrected copies of a model's small files."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_conformance.harness.fix.json_text import value_at, with_key, with_value


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents: dict[str, bytes] = {}
        self._settled: set[str] = set()

    def changed(self) -> dict[str, bytes]:
        return {name: content for name, content in self._contents.items() if content != self._original(name)}

    def apply(self, edits: list[dict[str, Any]]) -> bool:
        """Returns whether that changed anything. Where two fixes want one place, the first has it."""
        before = self.changed()
        if self._settled & {edit["place"] for edit in edits if "add" not in edit}:
            return False
        for edit in edits:
            name, _, keys = edit["place"].partition(": ")
            content = self._contents.get(name) or self._original(name) or b"{}\n"
            encoding = json.detect_encoding(content)
            text = _edited(content.decode(encoding), keys.split("."), edit)
            self._contents[name] = text.encode(edit.get("encoding", encoding))
            self._settled.add(edit["place"])
        return self.changed() != before

    def diff(self) -> Iterator[str]:
        for name, content in self.changed().items():
            before, after = (
                each.decode(json.detect_encoding(each)) for each in (self._original(name), content)
            )
            lines = difflib.unified_diff(
                before.splitlines(), after.splitlines(), f"a/{name}", f"b/{name}", n=1, lineterm=""
            )
            yield from list(lines) or [f"{name}: the same text, as UTF-8 with no byte-order mark"]

    def _original(self, name: str) -> bytes:
        return (self.folder / name).read_bytes() if (self.folder / name).exists() else b""


def _edited(text: str, keys: list[str], edit: dict[str, Any]) -> str:
    if "text" in edit or "encoding" in edit:
        return edit.get("text", text)
    if "rename" in edit:
        return with_key(text, keys, edit["rename"])
    held = value_at(text, keys)
    if "token" in edit:  # which is saved as its text, or as an object that holds it
        return with_value(text, keys + ["content"] * isinstance(held, dict), edit["token"])
    if "add" in edit:
        ids = held if isinstance(held, list) else [] if held is None else [held]
        return text if edit["add"] in ids else with_value(text, keys, [*ids, edit["add"]])
    return with_value(text, keys, edit["set"])
