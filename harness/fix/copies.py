"""Applies edits to in-memory copies of a model's config, tokenizer and template files."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_conformance.harness.fix.json_text import get_json_value, rename_json_key, set_json_value


class EditedModelFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents: dict[str, bytes] = {}
        self._edited_places: set[str] = set()

    def changed_files(self) -> dict[str, bytes]:
        return {
            name: content
            for name, content in self._contents.items()
            if content != self._original_content(name)
        }

    def apply(self, edits: list[dict[str, Any]]) -> bool:
        """Returns whether any file changed. If two fixes set the same value, the first one wins."""
        before = self.changed_files()
        if self._edited_places & {edit["place"] for edit in edits if "add" not in edit}:
            return False
        for edit in edits:
            name, _, keys = edit["place"].partition(": ")
            content = self._contents.get(name) or self._original_content(name) or b"{}\n"
            encoding = json.detect_encoding(content)
            text = _apply_edit(content.decode(encoding), keys.split("."), edit)
            self._contents[name] = text.encode(edit.get("encoding", encoding))
            self._edited_places.add(edit["place"])
        return self.changed_files() != before

    def diff(self) -> Iterator[str]:
        for name, content in self.changed_files().items():
            before, after = _decode_lines(self._original_content(name)), _decode_lines(content)
            lines = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", n=1, lineterm="")
            yield from list(lines) or [f"{name}: same text, now encoded as UTF-8 with no byte-order mark"]

    def _original_content(self, name: str) -> bytes:
        return (self.folder / name).read_bytes() if (self.folder / name).exists() else b""


def _decode_lines(content: bytes) -> list[str]:
    return content.decode(json.detect_encoding(content)).splitlines()


def _apply_edit(text: str, keys: list[str], edit: dict[str, Any]) -> str:
    if "text" in edit or "encoding" in edit:
        return edit.get("text", text)
    if "rename" in edit:
        return rename_json_key(text, keys, edit["rename"])
    current = get_json_value(text, keys)
    if "token" in edit:
        # A token is saved as a string, or as an object with the string under "content".
        return set_json_value(text, [*keys, "content"] if isinstance(current, dict) else keys, edit["token"])
    if "add" in edit:
        if current is None:
            current = []
        ids = current if isinstance(current, list) else [current]
        return text if edit["add"] in ids else set_json_value(text, keys, [*ids, edit["add"]])
    return set_json_value(text, keys, edit["set"])
