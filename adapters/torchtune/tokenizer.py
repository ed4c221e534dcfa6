"""torchtune's tokenizers. It has one class per family, and none parses special tokens in text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.stock_tokens import require_stock_tokens, stock_llama3_ranks

if TYPE_CHECKING:
    from torchtune.modules.transforms.tokenizers import ModelTokenizer

    from llm_conformance.adapters.values import (
        Messages,
    )
    from llm_conformance.fixtures.model import Model


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.tokenizer_files import sentencepiece_file

    if ranks := stock_llama3_ranks(model):
        return Load(load_llama3, {"ranks": ranks})
    if model.model_type == "phi3" and (file := sentencepiece_file(model)):
        require_stock_tokens(model, "phi3")
        return Load(load_phi3, {"file": file}, theirs=True)
    raise Unsupported("of torchtune's tokenizers, we drive Llama 3's and Phi-3's")


def load_llama3(ranks: Path) -> ModelTokenizer:
    from torchtune.models.llama3 import llama3_tokenizer

    return llama3_tokenizer(str(ranks))


def load_phi3(file: Path) -> ModelTokenizer:
    from torchtune.models.phi3 import phi3_mini_tokenizer

    return phi3_mini_tokenizer(str(file))


def is_llama3(tokenizer: ModelTokenizer) -> bool:
    return hasattr(tokenizer, "tt_model")


@operation(roles.Tokenizer.encode)
def encode(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=False, add_eos=False)


@operation(roles.Tokenizer.encode, adds="bos")
def encode_with_bos(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=True, add_eos=False)


@operation(roles.Tokenizer.encode, adds="both", default=True)
def encode_by_default(tokenizer: ModelTokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)


@operation(roles.Tokenizer.decode)
def decode(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False)


@operation(roles.Tokenizer.decode, when=is_llama3, replaces=decode)
def decode_past_eos(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=False)


@operation(roles.Tokenizer.decode, when=is_llama3, skips=True)
def decode_skipping(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=True)


@operation(roles.Tokenizer.decode, skips=True, default=True, ends_at_eos=True)
def decode_by_default(tokenizer: ModelTokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.special_id)
def special_id(tokenizer: ModelTokenizer, name: str) -> int | None:
    if name not in tokenizer.special_tokens:
        raise NotImplementedError(f"the table of special tokens does not list {name}")
    return tokenizer.special_tokens[name]


@operation(roles.Tokenizer.pad_id)
def pad_id(tokenizer: ModelTokenizer, _: object) -> int:
    return tokenizer.pad_id


@operation(roles.Tokenizer.stops_on)
def stops_on(tokenizer: ModelTokenizer, id: int) -> bool:
    return id in tokenizer.stop_tokens


@operation(roles.Tokenizer.chat, own_format=True)
def encode_messages(tokenizer: ModelTokenizer, messages: Messages) -> list[int]:
    from torchtune.data import Message

    return tokenizer({"messages": [Message(**message) for message in messages]}, inference=True)["tokens"]


@operation(roles.Tokenizer.chat, own_format=True, when=is_llama3, replaces=encode_messages)
def encode_for_inference(tokenizer: ModelTokenizer, messages: Messages) -> list[int]:
    from torchtune.data import Message

    turns = [Message(**message) for message in [*messages, {"role": "assistant", "content": ""}]]
    return tokenizer({"messages": turns}, inference=True)["tokens"]
