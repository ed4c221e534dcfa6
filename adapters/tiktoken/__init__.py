"""OpenAI's tiktoken, on a rank file."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Adapter, Context, Load, operation, provides

if TYPE_CHECKING:
    from tiktoken import Encoding

    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "tiktoken",
    "pip install tiktoken",
    module="tiktoken",
    requirements=("tiktoken",),
    environ={"TIKTOKEN_CACHE_DIR": ""},  # it caches a file by its path, whatever the content
    gaps=Path(__file__).with_name("gaps.toml"),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context, reloaded: bool = False) -> Load:
    from llm_conformance.fixtures.families import TOKENIZERS
    from llm_conformance.fixtures.vocabulary import llama3_ranks, vocabulary_of

    if (ranks := llama3_ranks(model)) is None:
        raise Unsupported("tiktoken needs a rank file, and only Llama 3's vocabulary comes with one")
    # The special ids are ours to give, so this adapter has no `special_id` operation.
    vocabulary = vocabulary_of(model)
    named = {token.text: id for id, token in vocabulary.added.items() if not token.reserved}
    arguments = {
        "ranks": ranks,
        "pattern": TOKENIZERS["llama3"].pattern,
        "named": named,
        "rows": vocabulary.rows,
    }
    return Load(load_pickled_copy if reloaded else load, arguments)


def load(ranks: Path, pattern: str, named: dict[str, int], rows: int) -> Encoding:
    from tiktoken import Encoding
    from tiktoken.load import load_tiktoken_bpe

    pieces = load_tiktoken_bpe(str(ranks))
    reserved = {f"<|reserved_{id}|>": id for id in range(len(pieces), rows) if id not in named.values()}
    return Encoding("model", pat_str=pattern, mergeable_ranks=pieces, special_tokens=named | reserved)


def load_pickled_copy(ranks: Path, pattern: str, named: dict[str, int], rows: int) -> Encoding:
    used = load(ranks, pattern, named, rows)
    used.decode(used.encode("Hello"))
    return pickle.loads(pickle.dumps(used))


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


@operation(roles.Tokenizer.encode, parses=True, when=lambda encoding: hasattr(encoding, "encode_to_numpy"))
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
