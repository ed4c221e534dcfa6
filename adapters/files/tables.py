"""Compares two copies of a vocabulary or merge list, and runs pre-tokenizers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.gguf_file import is_gguf
from llm_conformance.adapters.files.tokens import has_tokenizer_json
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import load_tokenizer_json
from llm_conformance.fixtures.formats.gguf_file import metadata
from llm_conformance.fixtures.formats.tables import regex_pre_tokenizer


@operation(roles.Files.difference)
def first_difference(
    path: Path, _: object, copy: Any, original: Any, source: Path, leave: list[int]
) -> dict[str, Any] | None:
    """The first entry in which `copy(path)` differs from `original(source)`, ignoring the ids in `leave`.

    "at" is the entry's index, and "of" is the number of entries that differ.
    """
    actual, expected, ignored = copy(path), original(source), set(leave)
    if not actual and path == source:  # deleting a stale file is a valid fix
        return None
    differing = sorted(
        index for index, entry in expected.items() if actual.get(index) != entry and index not in ignored
    )
    if not differing:
        return None
    first = differing[0]
    return {"at": first, "is": actual.get(first), "should be": expected[first], "of": len(differing)}


@operation(roles.Files.repeated, when=is_gguf)
def repeated_token(file: Path, key: str) -> list[Any]:
    """The first token that is in the vocabulary twice, as [text, id, id]. Empty if there is none."""
    seen: dict[str, int] = {}
    for id, text in enumerate(metadata(file)[key]):
        if text and seen.setdefault(text, id) != id:
            return [text, seen[text], id]
    return []


@operation(roles.Files.split, when=has_tokenizer_json)
def split_by_json(folder: Path, text: str) -> list[str]:
    """Splits text with the pre_tokenizer in tokenizer.json."""
    splitter = load_tokenizer_json(folder).pre_tokenizer
    return [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] if splitter else [text]


@operation(roles.Files.split, when=is_gguf)
def split_by_name(file: Path, text: str, patterns: dict[str, list[str]]) -> list[str]:
    """Splits ASCII text as llama.cpp does, with the pre-tokenizer named in tokenizer.ggml.pre."""
    name = metadata(file).get("tokenizer.ggml.pre") or "default"
    return [piece for piece, _ in regex_pre_tokenizer(tuple(patterns[name])).pre_tokenize_str(text)]


@operation(roles.Files.cut)
def cut_tokens(path: Path, sample_size: int, /, pieces: Any, split: Any, **options: Any) -> dict[str, Any]:
    """The share of ASCII tokens that the pre-tokenizer splits, in a sample of up to `sample_size` tokens.

    No text can encode to such a token.
    """
    tokens = list(pieces(path).values())
    sample = tokens[:: len(tokens) // sample_size + 1]
    words = [token.translate(str.maketrans("ĠĊĉ", " \n\t")) for token in sample]
    words = [word for word in words if word.isascii()]
    unreachable = [word for word in words if len(split(path, word, **options)) > 1]
    return {"share": len(unreachable) / max(len(words), 500), "such as": unreachable[:3]}
