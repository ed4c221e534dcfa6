"""Releases of tiktoken that cannot read a local rank file without blobfile, which is an extra."""

from __future__ import annotations

import base64
import os
import pickle
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters import tiktoken as todays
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
    plain = todays.tokenizer_of(model, context, reloaded)
    if context.call(reads_local_files):
        return plain
    return replace(plain, function=load, arguments={**plain.arguments, "pickled": reloaded})


def load(ranks: Path, pattern: str, named: dict[str, int], rows: int, pickled: bool) -> Encoding:
    from tiktoken import Encoding

    lines = map(bytes.split, ranks.read_bytes().splitlines())
    pieces = {base64.b64decode(piece): int(rank) for piece, rank in lines}
    reserved = {f"<|reserved_{id}|>": id for id in {*range(rows)} - {*pieces.values(), *named.values()}}
    encoding = Encoding("model", pat_str=pattern, mergeable_ranks=pieces, special_tokens=named | reserved)
    return pickle.loads(pickle.dumps(encoding)) if pickled else encoding
