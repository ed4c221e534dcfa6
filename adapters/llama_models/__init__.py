"""Meta's reference tokenizer and chat formatter."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import Adapter, Context, Load, operation, provides
from llm_conformance.adapters.shared.builtin_tokens import llama3_limits, standard_rank_file

if TYPE_CHECKING:
    from llama_models.llama3.tokenizer import Tokenizer

    from llm_conformance.adapters.values import (
        Messages,
    )
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "llama-models",
    "pip install llama-models",
    module="llama_models",
    requirements=("llama-models", "tiktoken"),
    limits=llama3_limits("llama_models/llama3/tokenizer.py"),
    gaps=Path(__file__).with_name("gaps.toml"),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    if ranks := standard_rank_file(model, "llama3"):
        return Load(load_llama3, {"ranks": ranks})
    if ranks := standard_rank_file(model, "llama4"):
        return Load(load_llama4, {"ranks": ranks})
    raise Unsupported("llama-models supports only the Llama 3 and Llama 4 vocabularies")


def load_llama4(ranks: Path) -> Tokenizer:
    from llama_models.llama4.tokenizer import Tokenizer

    return Tokenizer(ranks)


def load_llama3(ranks: Path) -> Tokenizer:
    from llama_models.llama3.tokenizer import Tokenizer

    return Tokenizer(ranks)


@operation(roles.Tokenizer.encode, default=True)
def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=False)


@operation(roles.Tokenizer.encode, parses=True)
def encode_allowing_special(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=False, allowed_special="all")


@operation(roles.Tokenizer.encode, adds="bos")
def encode_with_bos(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, bos=True, eos=False)


@operation(roles.Tokenizer.encode, adds="eos")
def encode_with_eos(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, bos=False, eos=True)


@operation(roles.Tokenizer.decode, default=True)
def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation(roles.Tokenizer.special_id)
def special_id(tokenizer: Tokenizer, name: str) -> int | None:
    """The id of the special token with this text, if there is one."""
    return tokenizer.special_tokens.get(name)


@operation(roles.Tokenizer.pad_id)
def pad_id(tokenizer: Tokenizer, _: object) -> int:
    return tokenizer.pad_id


@operation(roles.Tokenizer.stops_on, calls="tokenizer.stop_tokens")
def stops_on(tokenizer: Tokenizer, id: int) -> bool:
    """Whether generation stops on this token id."""
    return id in tokenizer.stop_tokens


# Llama 4's formatter cannot be imported without torchvision.
@operation(
    roles.Tokenizer.chat,
    calls="ChatFormat.encode_dialog_prompt",
    own_format=True,
    when=lambda tokenizer: "llama3" in type(tokenizer).__module__,
)
def encode_dialog(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    from llama_models.datatypes import RawMessage
    from llama_models.llama3.chat_format import ChatFormat

    return ChatFormat(tokenizer).encode_dialog_prompt([RawMessage(**message) for message in messages]).tokens
