"""Writes corrected files to the --fix folder, and replaces or deletes only those that --fix wrote before.

That folder is meant to be copied into a model, so the record of what we wrote is kept in the cache.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import write_atomically

# A folder that holds one of these, and did not get it from us, is some other model.
MODEL_FILES = {
    *("config.json", "generation_config.json", "adapter_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.json", "chat_template.jinja"),
}


def replace_fixes(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """Returns the names of an earlier run's files that were deleted. Raises UsageError."""
    try:
        present = [file for file in sorted(folder.glob("*")) if file.suffix in (".json", ".jinja")]
        ours = [file for file in present if _is_ours(file, contents.get(file.name))]
        foreign = [file for file in present if file not in ours and file.name in {*MODEL_FILES, *contents}]
        if foreign and (contents or ours):
            raise UsageError(
                f"{foreign[0]} was not written by --fix, or has changed since. Give a new or empty folder."
            )
        for name, content in contents.items():
            write_atomically(_record(folder / name, content), b"")
            write_atomically(folder / name, content)
        stale = [file for file in ours if file.name not in contents]
        for file in stale:
            record = _record(file, file.read_bytes())
            file.unlink()
            record.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write to {error.filename or folder}: {error.strerror or error}.") from error
    return [file.name for file in stale]


def _is_ours(file: Path, new_content: bytes | None) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    content = file.read_bytes()
    return content == new_content or _record(file, content).exists()


def _record(file: Path, content: bytes) -> Path:
    """An empty file, whose existence says that we wrote this content to this place."""
    return cache_folder() / "fixes" / hashlib.sha256(os.fsencode(file.resolve()) + content).hexdigest()
