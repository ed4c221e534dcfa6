"""Hugging Face's tokenizers library, on the model's tokenizer.json."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Adapter, Context, Load, operation, provides

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from llm_conformance.adapters.values import Masked, Padding
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "tokenizers",
    "pip install tokenizers",
    module="tokenizers",
    requirements=("tokenizers",),
    gaps=Path(__file__).with_name("gaps.toml"),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    vocabulary_of(model)  # raises if the file is unreadable, which is not the runtime's fault
    if (file := model.file("tokenizer.json")) is None:
        raise Unsupported("the model has no tokenizer.json")
    return Load(load_save_and_reload_tokenizer if reloaded else load_tokenizer, {"file": file}, theirs=True)


def load_tokenizer(file: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_save_and_reload_tokenizer(file: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = load_tokenizer(file)
    tokenizer.decode(tokenizer.encode("Hello").ids)
    with tempfile.NamedTemporaryFile() as saved:
        tokenizer.save(saved.name)
        return Tokenizer.from_file(saved.name)


@operation(roles.Tokenizer.encode, parses=True)
def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


@operation(roles.Tokenizer.encode)
def encode_unparsed(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes the text of special tokens as ordinary text."""
    tokenizer.encode_special_tokens = True
    try:
        return tokenizer.encode(text, add_special_tokens=False).ids
    finally:
        tokenizer.encode_special_tokens = False


@operation(roles.Tokenizer.encode, parses=True, adds="declared", default=True)
def encode_by_default(tokenizer: Tokenizer, text: str) -> list[int]:
    """Calls `encode` with its default arguments, which add BOS and EOS as the file declares."""
    return tokenizer.encode(text).ids


@operation(roles.Tokenizer.encode_batch)
def encode_batch(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]


def has_pre_1_0_api(tokenizer: Tokenizer) -> bool:
    """From release 1.0 on, encoding uses a compiled tokenizer, which has different methods."""
    return hasattr(tokenizer, "enable_padding")


@operation(
    roles.Tokenizer.encode_padded,
    calls="tokenizer.encode_batch with padding and truncation",
    when=has_pre_1_0_api,
)
def pad_and_truncate(tokenizer: Tokenizer, batch: Padding, pad: int) -> list[Masked]:
    length, multiple = batch.get("length"), batch.get("multiple")
    tokenizer.enable_padding(direction=batch["side"], pad_id=pad, length=length, pad_to_multiple_of=multiple)
    if "truncate" in batch:
        tokenizer.enable_truncation(length, direction=batch["truncate"])
    try:
        rows = tokenizer.encode_batch(batch["texts"], add_special_tokens=batch["special"])
    finally:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return [{"ids": row.ids, "mask": row.attention_mask} for row in rows]


@operation(roles.Tokenizer.offsets, when=has_pre_1_0_api)
def offsets(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """[id, start, end] for each token, with its character offsets in the text."""
    encoding = tokenizer.encode(text, add_special_tokens=False)
    return [[encoding.ids[index], *span] for index, span in enumerate(encoding.offsets)]


@operation(roles.Tokenizer.decode)
def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False)


@operation(roles.Tokenizer.decode, skips=True, default=True)
def decode_by_default(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Calls `decode` with its default arguments, which skip special tokens."""
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.decode_batch)
def decode_batch(tokenizer: Tokenizer, rows: list[list[int]]) -> list[str]:
    return tokenizer.decode_batch(rows, skip_special_tokens=False)


@operation(roles.Tokenizer.decode_batch, skips=True, when=has_pre_1_0_api)
def decode_batch_by_default(tokenizer: Tokenizer, rows: list[list[int]]) -> list[str]:
    return tokenizer.decode_batch(rows)


@operation(roles.Tokenizer.stream, calls="DecodeStream.step", never_flushes=True)
def decode_stream(tokenizer: Tokenizer, ids: list[int]) -> str:
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return "".join(stream.step(tokenizer, id) or "" for id in ids)


@operation(roles.Tokenizer.special_id)
def token_to_id(tokenizer: Tokenizer, name: str) -> int | None:
    return tokenizer.token_to_id(name)
