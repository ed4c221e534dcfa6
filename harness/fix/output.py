"""Writes corrected files to the --fix folder, and replaces or deletes only those that --fix wrote before.

Users copy that folder into their model, so the record of what --fix wrote is kept in the cache instead.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import write_atomically

# If the folder has one of these files and --fix did not write it, the folder holds some other model.
MODEL_CONFIG_FILENAMES = {
    *("config.json", "generation_config.json", "adapter_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.json", "chat_template.jinja"),
}


def replace_corrected_files(folder: Path, contents: Mapping[str, bytes]) -> list[str]:
    """Writes `contents`, deletes an earlier run's other files and returns their names. Raises UsageError."""
    try:
        present = [file for file in sorted(folder.glob("*")) if file.suffix in (".json", ".jinja")]
        ours = [file for file in present if _was_written_by_fix(file, contents.get(file.name))]
        foreign = [
            file for file in present if file not in ours and file.name in {*MODEL_CONFIG_FILENAMES, *contents}
        ]
        if foreign and (contents or ours):
            raise UsageError(
                f"{foreign[0]} was not written by --fix, or has changed since. Give --fix a new or empty "
                "folder."
            )
        for name, content in contents.items():
            write_atomically(_written_by_fix_marker_path(folder / name, content), b"")
            write_atomically(folder / name, content)
        stale = [file for file in ours if file.name not in contents]
        for file in stale:
            receipt = _written_by_fix_marker_path(file, file.read_bytes())
            file.unlink()
            receipt.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write to {error.filename or folder}: {error.strerror or error}.") from error
    return [file.name for file in stale]


def _was_written_by_fix(file: Path, new_content: bytes | None) -> bool:
    if file.is_symlink() or not file.is_file():
        return False
    content = file.read_bytes()
    return content == new_content or _written_by_fix_marker_path(file, content).exists()


def _written_by_fix_marker_path(file: Path, content: bytes) -> Path:
    """The path of an empty file, whose existence records that --fix wrote `content` to `file`."""
    return cache_folder() / "fixes" / hashlib.sha256(os.fsencode(file.resolve()) + content).hexdigest()
