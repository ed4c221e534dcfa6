"""Where two copies of a tokenizer's lists first differ, and how a pre-tokenizer cuts text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.files.tokens import has_json
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import tokenizer_in
from llm_conformance.fixtures.formats.gguf_file import metadata
from llm_conformance.fixtures.formats.tables import splitter_of


@operation(roles.Files.difference)
def first_difference(
    path: Path, _: object, copy: Any, original: Any, source: Path, leave: list[int]
) -> dict[str, Any] | None:
    """Where `copy(path)` departs from `original(source)`, apart from the ids to `leave`."""
    copied, wanted, left = copy(path), original(source), set(leave)
    if not copied and path == source:  # a stale file is mended by deleting it
        return None
    at = sorted(index for index, entry in wanted.items() if copied.get(index) != entry and index not in left)
    return {"at": at[0], "is": copied.get(at[0]), "should be": wanted[at[0]], "of": len(at)} if at else None


@operation(roles.Files.repeated, when=is_gguf)
def repeated_token(file: Path, key: str) -> list[Any]:
    """The first text that has two ids, and those ids."""
    seen: dict[str, int] = {}
    for id, text in enumerate(metadata(file)[key]):
        if text and seen.setdefault(text, id) != id:
            return [text, seen[text], id]
    return []


@operation(roles.Files.split, when=has_json)
def split_by_json(folder: Path, text: str) -> list[str]:
    splitter = tokenizer_in(folder).pre_tokenizer
    return [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] if splitter else [text]


@operation(roles.Files.split, when=is_gguf)
def split_by_name(file: Path, text: str, patterns: dict[str, list[str]]) -> list[str]:
    """As llama.cpp cuts an ASCII text under the pre-tokenizer that the file names."""
    name = metadata(file).get("tokenizer.ggml.pre") or "default"
    return [piece for piece, _ in splitter_of(tuple(patterns[name])).pre_tokenize_str(text)]


@operation(roles.Files.cut)
def cut_tokens(path: Path, size: int, /, pieces: Any, split: Any, **options: Any) -> dict[str, Any]:
    """Of a sample of the ASCII tokens, those that the pre-tokenizer cuts, so that no text encodes to them."""
    spelled = list(pieces(path).values())
    words = [text.translate(str.maketrans("ĠĊĉ", " \n\t")) for text in spelled[:: len(spelled) // size + 1]]
    words = [word for word in words if word.isascii()]
    cut = [word for word in words if len(split(path, word, **options)) > 1]
    return {"share": len(cut) / max(len(words), 500), "such as": cut[:3]}
