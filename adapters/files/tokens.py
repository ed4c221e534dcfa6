"""Reads tokens and ids from each of a folder's tokenizer files separately."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files.folder import is_folder, setting
from llm_conformance.adapters.protocol import operation
from llm_conformance.fixtures.formats.folder import (
    TIKTOKEN_RANK_FILE_PATTERNS,
    first_matching_file,
    load_sentencepiece,
    load_tekken,
    load_tokenizer_json,
    read_json,
)
from llm_conformance.fixtures.formats.ranks import read_tiktoken_ranks


def has_tokenizer_json(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file()


@functools.lru_cache(maxsize=8)
def read_added_tokens(folder: Path, place: str) -> dict[str, dict[str, Any]]:
    """The added tokens that one file lists, keyed by their text."""
    name, _, key = place.partition(": ")
    content = read_json(folder / Path(name).name)
    if key == "added_tokens":
        return {token["content"]: token for token in content.get(key) or []}
    if key == "added_tokens_decoder":
        return {token["content"]: token | {"id": int(id)} for id, token in (content.get(key) or {}).items()}
    if key == "post_processor":
        steps = (content.get(key) or {}).get("processors") or [content.get(key) or {}]
        entries = [entry for step in steps for entry in step.get("special_tokens", {}).values()]
        return {
            text: {"id": id}
            for entry in entries
            for text, id in zip(entry["tokens"], entry["ids"], strict=False)
        }
    return {text: {"id": id} for text, id in content.items()}


@operation(roles.Files.listed, when=is_folder)
def listed_texts(folder: Path, added_token_list_location: str) -> list[str]:
    """The texts of the added tokens in one list, such as "added_tokens.json"."""
    return list(read_added_tokens(folder, added_token_list_location))


@operation(roles.Files.listed_as, when=is_folder)
def listed_as(folder: Path, text: str, place: str, field: str = "id") -> Any:
    """One field of an added token, such as "id" or "special", in the list at `place`."""
    return read_added_tokens(folder, place).get(text, {}).get(field)


@operation(roles.Files.token_id, when=has_tokenizer_json)
def token_id(folder: Path, text: str) -> int | None:
    return load_tokenizer_json(folder).token_to_id(text)


@operation(roles.Files.token_id, when=lambda path: is_folder(path) and not has_tokenizer_json(path))
def token_id_in_older_files(folder: Path, text: str) -> int | None:
    """A token's id in a folder that has no tokenizer.json."""
    for place in ("tokenizer_config.json: added_tokens_decoder", "added_tokens.json", "vocab.json"):
        if text in read_added_tokens(folder, place):
            return listed_as(folder, text, place)
    if (folder / "tekken.json").exists():
        return load_tekken(folder).vocab().index(text) if text in load_tekken(folder).vocab() else None
    if (folder / "vocab.json").exists() or (processor := load_sentencepiece(folder)) is None:
        return None
    return processor.piece_to_id(text) if processor.id_to_piece(processor.piece_to_id(text)) == text else None


@operation(roles.Files.last_id, when=is_folder)
def highest_id(folder: Path, _: object) -> int:
    """The highest token id in the folder's tokenizer."""
    if has_tokenizer_json(folder):
        return max(load_tokenizer_json(folder).get_vocab().values())
    if pieces := read_json(folder / "vocab.json"):
        return max(pieces.values())
    if (folder / "tekken.json").exists():
        return load_tekken(folder).n_words - 1
    if processor := load_sentencepiece(folder):
        return len(processor) - 1
    return len(read_tiktoken_ranks(first_matching_file(folder, TIKTOKEN_RANK_FILE_PATTERNS) or folder)) - 1


@operation(roles.Files.id_at, when=is_folder)
def id_at(folder: Path, token_setting_location: str, find: Any) -> Any:
    """The id that a setting such as pad_token refers to. Text that is not a token is returned as it is."""
    value = setting(folder, token_setting_location)
    id = find(folder, value) if token_setting_location.endswith("_token") and isinstance(value, str) else None
    return value if id is None else id


@operation(roles.Files.unlisted, when=is_folder)
def tokens_without_an_id(folder: Path, token_list_location: str, find: Any) -> list[str]:
    """The tokens listed at `token_list_location` that are not in the vocabulary."""
    saved = setting(folder, token_list_location) or []
    tokens = saved.values() if isinstance(saved, dict) else saved
    texts = [token["content"] if isinstance(token, dict) else token for token in tokens]
    return [text for text in texts if find(folder, text) is None]


@operation(roles.Files.encode, when=has_tokenizer_json)
def encode(folder: Path, text: str) -> list[int]:
    return load_tokenizer_json(folder).encode(text, add_special_tokens=False).ids


@operation(roles.Files.encode_all, when=has_tokenizer_json)
def encode_each(folder: Path, texts: list[str]) -> list[list[int]]:
    return [encode(folder, text) for text in texts]


@operation(roles.Files.round_trip, when=has_tokenizer_json)
def round_trip(folder: Path, text: str) -> str:
    """Encodes and then decodes a text with tokenizer.json."""
    return load_tokenizer_json(folder).decode(encode(folder, text))


@operation(roles.Files.count, when=has_tokenizer_json)
def times_matched(folder: Path, before_token_after: list[str]) -> int:
    """How often a token is recognized in `before_token_after`, which is [text before, token, text after]."""
    return sum(
        id == token_id(folder, before_token_after[1]) for id in encode(folder, "".join(before_token_after))
    )


@operation(roles.Files.added_bos_eos, when=has_tokenizer_json)
def frame(folder: Path, before_or_after_text: str) -> list[int]:
    """The ids that the post-processor puts "before" or "after" each text."""
    encoding = load_tokenizer_json(folder).encode("a")
    text_positions = [index for index, added in enumerate(encoding.special_tokens_mask) if not added] or [0]
    if before_or_after_text == "before":
        return encoding.ids[: text_positions[0]]
    return encoding.ids[text_positions[-1] + 1 :]


@operation(roles.Files.sentencepiece_encode, when=is_folder)
def encode_by_sentencepiece(folder: Path, text: str) -> list[int]:
    processor = load_sentencepiece(folder)
    return processor.encode(text) if processor else encode(folder, text)


@operation(roles.Files.merges, when=has_tokenizer_json)
def merge_count(folder: Path, _: object) -> int | None:
    model = read_json(folder / "tokenizer.json")["model"]
    return len(model["merges"]) if "merges" in model else None


@operation(roles.Files.shared_ids, when=has_tokenizer_json)
def ids_of_two_tokens(folder: Path, _: object) -> list[Any]:
    """The first id that two tokens share, as [id, text, text]. Empty if there is none."""
    vocab, seen = read_json(folder / "tokenizer.json")["model"]["vocab"], dict[int, str]()
    for text, id in vocab.items() if isinstance(vocab, dict) else []:
        if seen.setdefault(id, text) != text:
            return [id, seen[id], text]
    return []


@operation(roles.Files.tekken_encode, when=is_folder)
def encode_by_tekken(folder: Path, text: str) -> list[int]:
    """Encodes a text with Mistral's tekken.json."""
    return load_tekken(folder).encode(text, bos=False, eos=False)


@operation(roles.Files.piece, when=has_tokenizer_json)
def token_of(folder: Path, id: int) -> str | None:
    """The token that tokenizer.json has at this id."""
    return load_tokenizer_json(folder).id_to_token(id)


@operation(roles.Files.piece, when=lambda path: is_folder(path) and not has_tokenizer_json(path))
def piece_of(folder: Path, id: int) -> str | None:
    """The token that the SentencePiece model has at this id."""
    return load_sentencepiece(folder).id_to_piece(id) if id < len(load_sentencepiece(folder)) else None
