"""tokenizers 1.0, in which a tokenizer is compiled before use.

A replacement has the name of what it replaces, so that a stored case finds its call in any release.
"""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters import tokenizers as uncompiled
from llm_conformance.adapters.protocol import Context, Load, operation, provides

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from llm_conformance.fixtures.model import Model


def compiles(_: object = None) -> bool:
    from tokenizers import Tokenizer

    return hasattr(Tokenizer, "compile")


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    plain = uncompiled.tokenizer_of(model, context, reloaded)
    return replace(plain, function=load_saved_copy if reloaded else load) if context.call(compiles) else plain


def read(file: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer


def load(file: Path) -> Tokenizer:
    return read(file).compile()


def load_saved_copy(file: Path) -> Tokenizer:
    with tempfile.NamedTemporaryFile() as copy:
        read(file).save(copy.name)
        return load(Path(copy.name))


@operation(roles.Tokenizer.encode, when=compiles, replaces=uncompiled.encode_unparsed)
def encode_unparsed(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids


@operation(
    roles.Tokenizer.decode_batch,
    calls="tokenizer.decode_batch",
    when=compiles,
    replaces=uncompiled.decode_batch,
)
def decode_batch(tokenizer: Tokenizer, rows: list[list[int]]) -> list[str]:
    raise NotImplementedError("decode-batch")


@operation(roles.Tokenizer.stream, never_flushes=True, when=compiles, replaces=uncompiled.decode_stream)
def decode_stream(tokenizer: Tokenizer, ids: list[int]) -> str:
    stream = tokenizer.decode_stream()
    return "".join(stream.step(id) or "" for id in ids)
