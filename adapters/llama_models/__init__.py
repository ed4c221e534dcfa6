"""Meta's reference tokenizer and chat formatter."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.families import llama3_limits, stock_llama3_ranks
from llm_conformance.adapters.protocol import Adapter, Context, Load, Unsupported, operation, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "llama-models",
    "pip install llama-models",
    module="llama_models",
    requirements=("llama-models", "tiktoken"),
    limits=llama3_limits("llama_models/llama3/tokenizer.py"),
)


@provides("tokenizer")
def tokenizer_of(model: Model, context: Context) -> Load:
    if (ranks := stock_llama3_ranks(model)) is None:
        raise Unsupported("llama-models serves only Llama 3's vocabulary")
    return Load(load, {"ranks": ranks})


def load(ranks: Path) -> Any:
    from llama_models.llama3.tokenizer import Tokenizer

    return Tokenizer(ranks)


@operation("tokenizer.encode", default=True)
def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=False)


@operation("tokenizer.encode", parses=True)
def encode_allowing_special(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=False, allowed_special="all")


@operation("tokenizer.encode", adds="bos")
def encode_with_bos(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, bos=True, eos=False)


@operation("tokenizer.encode", adds="eos")
def encode_with_eos(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=True)


@operation("tokenizer.decode", default=True)
def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation("tokenizer.special_id")
def special_id(tokenizer: Any, name: str) -> int | None:
    return tokenizer.special_tokens.get(name)


@operation("tokenizer.pad_id")
def pad_id(tokenizer: Any, _: Any) -> int:
    return tokenizer.pad_id


@operation("tokenizer.stops_on")
def stops_on(tokenizer: Any, id: int) -> bool:
    return id in tokenizer.stop_tokens


@operation("tokenizer.chat", own_format=True)
def encode_dialog(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    from llama_models.datatypes import RawMessage
    from llama_models.llama3.chat_format import ChatFormat

    return ChatFormat(tokenizer).encode_dialog_prompt([RawMessage(**message) for message in messages]).tokens
