"""Old releases of tiktoken, which cannot read a local rank file without the optional blobfile package."""

from __future__ import annotations

import base64
import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters import tiktoken as current
from llm_conformance.adapters.protocol import Context, Load, provides

if TYPE_CHECKING:
    from tiktoken import Encoding

    from llm_conformance.fixtures.model import Model


def reads_local_files() -> bool:
    from tiktoken.load import load_tiktoken_bpe

    try:
        load_tiktoken_bpe(os.devnull)
    except ImportError:
        return False
    return True


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    load = current.tokenizer_of(model, context, reloaded)
    if context.call(reads_local_files):
        return load
    return replace(load, function=load_encoding, arguments={**load.arguments, "pickled": reloaded})


def load_encoding(
    ranks: Path, pattern: str, special_tokens: dict[str, int], vocab_size: int, pickled: bool
) -> Encoding:
    from tiktoken import Encoding

    lines = map(bytes.split, ranks.read_bytes().splitlines())
    pieces = {base64.b64decode(piece): int(rank) for piece, rank in lines}
    unused_ids = set(range(vocab_size)) - {*pieces.values(), *special_tokens.values()}
    reserved = {f"<|reserved_{id}|>": id for id in unused_ids}
    encoding = Encoding(
        "model", pat_str=pattern, mergeable_ranks=pieces, special_tokens=special_tokens | reserved
    )
    return pickle.loads(pickle.dumps(encoding)) if pickled else encoding
