"""The long lists of a tokenizer, from each file that holds them, and where two copies first differ."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from llm_conformance.adapters.files.folder import read_json
from llm_conformance.adapters.files.gguf_file import is_gguf, metadata
from llm_conformance.adapters.files.tokens import has_json, sentencepiece_in, tokenizer_in
from llm_conformance.adapters.protocol import operation

Table = dict[int, Any]


def json_pieces(folder: Path) -> Table:
    """The ordinary tokens. Added ones may rename a piece, and have claims of their own."""
    content = read_json(folder / "tokenizer.json")
    vocab, added = content["model"]["vocab"], {token["id"] for token in content.get("added_tokens") or []}
    ids = vocab if isinstance(vocab, dict) else {entry[0]: id for id, entry in enumerate(vocab)}
    return {id: text for text, id in ids.items() if id not in added}


def json_merges(folder: Path) -> Table:
    merges = read_json(folder / "tokenizer.json")["model"].get("merges") or []
    return dict(enumerate(merge if isinstance(merge, str) else " ".join(merge) for merge in merges))


def vocab_json_pieces(folder: Path) -> Table:
    return {id: text for text, id in read_json(folder / "vocab.json").items()}


def merges_txt(folder: Path) -> Table:
    file = folder / "merges.txt"
    lines = file.read_text(encoding="utf-8-sig").split("\n") if file.exists() else []
    return dict(enumerate(line for line in lines if line and not line.startswith("#version")))


def sentencepiece_ids(folder: Path) -> range:
    return range(len(sentencepiece_in(folder) or []))


def sentencepiece_pieces(folder: Path) -> Table:
    return {id: sentencepiece_in(folder).id_to_piece(id) for id in sentencepiece_ids(folder)}


def sentencepiece_scores(folder: Path) -> Table:
    return {id: sentencepiece_in(folder).get_score(id) for id in sentencepiece_ids(folder)}


def gguf_pieces(file: Path) -> Table:
    return dict(enumerate(metadata(file).get("tokenizer.ggml.tokens", [])))


def gguf_merges(file: Path) -> Table:
    return dict(enumerate(metadata(file).get("tokenizer.ggml.merges", [])))


def gguf_scores(file: Path) -> Table:
    return dict(enumerate(metadata(file).get("tokenizer.ggml.scores", [])))


@operation("files.difference")
def first_difference(
    path: Path, _: Any, copy: Any, original: Any, source: Path, leave: list[int]
) -> dict[str, Any] | None:
    """Where `copy(path)` departs from `original(source)`, apart from the ids to `leave`."""
    copied, wanted, left = copy(path), original(source), set(leave)
    if not copied and path == source:  # a stale file is mended by deleting it
        return None
    at = sorted(index for index, entry in wanted.items() if copied.get(index) != entry and index not in left)
    return {"at": at[0], "is": copied.get(at[0]), "should be": wanted[at[0]], "of": len(at)} if at else None


@operation("files.repeated", when=is_gguf)
def repeated_token(file: Path, key: str) -> list[Any]:
    """The first text that has two ids, and those ids."""
    seen: dict[str, int] = {}
    for id, text in enumerate(metadata(file)[key]):
        if text and seen.setdefault(text, id) != id:
            return [text, seen[text], id]
    return []


@operation("files.split", when=has_json)
def split_by_json(folder: Path, text: str) -> list[str]:
    splitter = tokenizer_in(folder).pre_tokenizer
    return [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] if splitter else [text]


@operation("files.split", when=is_gguf)
def split_by_name(file: Path, text: str, patterns: dict[str, list[str]]) -> list[str]:
    """As llama.cpp cuts an ASCII text under the pre-tokenizer that the file names."""
    name = metadata(file).get("tokenizer.ggml.pre") or "default"
    return [piece for piece, _ in splitter_of(tuple(patterns[name])).pre_tokenize_str(text)]


@functools.lru_cache(maxsize=8)
def splitter_of(patterns: tuple[str, ...]) -> Any:
    from tokenizers import Regex, pre_tokenizers

    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in patterns])


def gguf_ordinary_pieces(file: Path) -> Table:
    types = dict(enumerate(metadata(file).get("tokenizer.ggml.token_type", [])))
    return {id: text for id, text in gguf_pieces(file).items() if types.get(id, 1) == 1}


@operation("files.cut")
def cut_tokens(path: Path, size: int, pieces: Any, split: Any, **options: Any) -> dict[str, Any]:
    """Of a sample of the ASCII tokens, those that the pre-tokenizer cuts, so that no text encodes to them."""
    spelled = list(pieces(path).values())
    words = [text.translate(str.maketrans("ĠĊĉ", " \n\t")) for text in spelled[:: len(spelled) // size + 1]]
    words = [word for word in words if word.isascii()]
    cut = [word for word in words if len(split(path, word, **options)) > 1]
    return {"share": len(cut) / max(len(words), 500), "such as": cut[:3]}
