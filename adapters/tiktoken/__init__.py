"""OpenAI's tiktoken, on a rank file."""

from __future__ import annotations

import importlib.util
import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import (
    NAMES_SPARE_ROWS,
    Adapter,
    Context,
    Limit,
    Load,
    operation,
    provides,
)

if TYPE_CHECKING:
    from tiktoken import Encoding

    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "tiktoken",
    "pip install tiktoken",
    module="tiktoken",
    requirements=("tiktoken",),
    environ={"TIKTOKEN_CACHE_DIR": ""},  # its cache is keyed by path, so it could return a stale file
    limits=(
        Limit(
            NAMES_SPARE_ROWS,
            True,
            "tiktoken was given a reserved token for each embedding row that has no token",
            "tiktoken/core.py",
        ),
    ),
    gaps=Path(__file__).with_name("gaps.toml"),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False, minimal: bool = False) -> Load:
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    # We supply the special token ids ourselves, so this adapter has no `special_id` operation.
    vocabulary = vocabulary_of(model)
    ranks, pattern, notes = ranks_and_pattern(model)
    if minimal:
        return Load(load_byte_encoding, {"pattern": pattern})
    special_tokens = {token.text: id for id, token in vocabulary.added.items() if not token.reserved}
    arguments = {
        "ranks": ranks,
        "pattern": pattern,
        "special_tokens": special_tokens,
        "vocab_size": vocabulary.rows,
    }
    return Load(load_pickled_copy if reloaded else load_encoding, arguments, notes)


def ranks_and_pattern(model: Model) -> tuple[Asset, str, tuple[str, ...]]:
    """The rank file, the split pattern, and notes for the report.

    A tokenizer.json that was converted from a rank file is converted back.
    """
    from llm_conformance.fixtures.assets import BuiltFolder
    from llm_conformance.fixtures.formats.ranks import write_ranks_from_tokenizer_json
    from llm_conformance.fixtures.ranked import known_tokenizer_with_vocab_size, rank_tokenizer_of
    from llm_conformance.fixtures.vocabulary import matching_llama_models_rank_file, vocabulary_of

    vocabulary, file = vocabulary_of(model), model.file("tokenizer.json")
    family = known_tokenizer_with_vocab_size(len(vocabulary.pieces))
    if family and (packaged := matching_llama_models_rank_file(model)):
        return packaged, family.pattern, ()
    if (rank_file := rank_tokenizer_of(model)) and not (file and rank_file.pre_tokenizer_regex_is_guessed):
        note = f"{model.name}: its split pattern is not known, so tiktoken was given Llama 3's pattern."
        return rank_file.file, rank_file.pattern, (note,) if rank_file.pre_tokenizer_regex_is_guessed else ()
    if family and file and vocabulary.token_format == "byte-level":
        folder = BuiltFolder(write_ranks_from_tokenizer_json, {"tokenizer": file, "count": family.ranks})
        return folder / "ranks.tiktoken", family.pattern, ()
    raise Unsupported("tiktoken needs a rank file or tekken.json, and this model has neither")


def load_encoding(ranks: Path, pattern: str, special_tokens: dict[str, int], vocab_size: int) -> Encoding:
    from tiktoken import Encoding
    from tiktoken.load import load_tiktoken_bpe

    pieces = load_tiktoken_bpe(str(ranks))
    unused_ids = set(range(vocab_size)) - {*pieces.values(), *special_tokens.values()}
    reserved = {f"<|reserved_{id}|>": id for id in unused_ids}
    return Encoding(
        "model", pat_str=pattern, mergeable_ranks=pieces, special_tokens=special_tokens | reserved
    )


def load_byte_encoding(pattern: str) -> Encoding:
    from tiktoken import Encoding

    single_bytes = {bytes([byte]): byte for byte in range(256)}
    return Encoding("bytes", pat_str=pattern, mergeable_ranks=single_bytes, special_tokens={})


def load_pickled_copy(ranks: Path, pattern: str, special_tokens: dict[str, int], vocab_size: int) -> Encoding:
    encoding = load_encoding(ranks, pattern, special_tokens, vocab_size)
    encoding.decode(encoding.encode("Hello"))
    return pickle.loads(pickle.dumps(encoding))


@operation(roles.Tokenizer.encode)
def encode_ordinary(encoding: Encoding, text: str) -> list[int]:
    return encoding.encode_ordinary(text)


@operation(roles.Tokenizer.encode, parses=True)
def encode_allowing_special(encoding: Encoding, text: str) -> list[int]:
    return encoding.encode(text, allowed_special="all")


@operation(roles.Tokenizer.encode)
def encode_unparsed(encoding: Encoding, text: str) -> list[int]:
    return encoding.encode(text, disallowed_special=())


@operation(roles.Tokenizer.encode, default=True, refuses_special=True)
def encode_by_default(encoding: Encoding, text: str) -> list[int]:
    return encoding.encode(text)


def can_encode_to_numpy(encoding: Encoding) -> bool:
    """tiktoken does not depend on numpy, so an environment with only tiktoken lacks it."""
    return hasattr(encoding, "encode_to_numpy") and importlib.util.find_spec("numpy") is not None


@operation(roles.Tokenizer.encode, parses=True, when=can_encode_to_numpy)
def encode_to_numpy(encoding: Encoding, text: str) -> list[int]:
    return encoding.encode_to_numpy(text, allowed_special="all").tolist()


@operation(roles.Tokenizer.encode_batch)
def encode_batch(encoding: Encoding, texts: list[str]) -> list[list[int]]:
    return encoding.encode_batch(texts, allowed_special="all")


@operation(roles.Tokenizer.decode, default=True)
def decode(encoding: Encoding, ids: list[int]) -> str:
    return encoding.decode(ids)


@operation(roles.Tokenizer.decode_batch)
def decode_batch(encoding: Encoding, rows: list[list[int]]) -> list[str]:
    return encoding.decode_batch(rows)


@operation(
    roles.Tokenizer.offsets,
    calls="encoding.decode_with_offsets",
    when=lambda encoding: hasattr(encoding, "decode_with_offsets"),
)
def decode_with_offsets(encoding: Encoding, text: str) -> list[list[int | None]]:
    ids = encoding.encode_ordinary(text)
    return [[ids[index], start, None] for index, start in enumerate(encoding.decode_with_offsets(ids)[1])]
