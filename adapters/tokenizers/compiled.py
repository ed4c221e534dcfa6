"""tokenizers 1.0, in which a tokenizer is compiled before use.

Each replacement keeps the name of the operation that it replaces, so stored cases replay on any release.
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


def has_compile_method(_: object = None) -> bool:
    from tokenizers import Tokenizer

    return hasattr(Tokenizer, "compile")


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    load = uncompiled.tokenizer_of(model, context, reloaded)
    if context.call(has_compile_method):
        return replace(load, function=load_save_and_reload_tokenizer if reloaded else load_tokenizer)
    return load


def load_uncompiled_tokenizer(file: Path) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer


def load_tokenizer(file: Path) -> Tokenizer:
    return load_uncompiled_tokenizer(file).compile()


def load_save_and_reload_tokenizer(file: Path) -> Tokenizer:
    with tempfile.NamedTemporaryFile() as saved:
        load_uncompiled_tokenizer(file).save(saved.name)
        return load_tokenizer(Path(saved.name))


@operation(roles.Tokenizer.encode, when=has_compile_method, replaces=uncompiled.encode_unparsed)
def encode_unparsed(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes the text of special tokens as ordinary text."""
    return tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids


@operation(
    roles.Tokenizer.decode_batch,
    calls="tokenizer.decode_batch",
    when=has_compile_method,
    replaces=uncompiled.decode_batch,
)
def decode_batch(tokenizer: Tokenizer, rows: list[list[int]]) -> list[str]:
    raise NotImplementedError("decode-batch")


@operation(
    roles.Tokenizer.stream, never_flushes=True, when=has_compile_method, replaces=uncompiled.decode_stream
)
def decode_stream(tokenizer: Tokenizer, ids: list[int]) -> str:
    stream = tokenizer.decode_stream()
    return "".join(stream.step(id) or "" for id in ids)
