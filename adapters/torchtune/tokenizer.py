"""torchtune's tokenizers. It has one class per family, and none parses special tokens in text."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.families import require_stock_tokens, stock_llama3_ranks
from llm_conformance.adapters.protocol import Context, Load, Unsupported, operation, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

PHI3_NAMES = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]


@provides("tokenizer")
def tokenizer_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.tokenizer_files import sentencepiece_file

    if ranks := stock_llama3_ranks(model):
        return Load(load_llama3, {"ranks": ranks})
    if model.model_type == "phi3" and (file := sentencepiece_file(model)):
        require_stock_tokens(model, PHI3_NAMES, rows=32_064)
        return Load(load_phi3, {"file": file}, theirs=True)
    raise Unsupported("of torchtune's tokenizers, we drive Llama 3's and Phi-3's")


def load_llama3(ranks: Path) -> Any:
    from torchtune.models.llama3 import llama3_tokenizer

    return llama3_tokenizer(str(ranks))


def load_phi3(file: Path) -> Any:
    from torchtune.models.phi3 import phi3_mini_tokenizer

    return phi3_mini_tokenizer(str(file))


def is_llama3(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "tt_model")


@operation("tokenizer.encode")
def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=False, add_eos=False)


@operation("tokenizer.encode", adds="bos")
def encode_with_bos(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=True, add_eos=False)


@operation("tokenizer.encode", adds="both", default=True)
def encode_by_default(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text)


@operation("tokenizer.decode")
def decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False)


@operation("tokenizer.decode", when=is_llama3, replaces=decode)
def decode_past_eos(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=False)


@operation("tokenizer.decode", when=is_llama3, skips=True)
def decode_skipping(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, truncate_at_eos=False, skip_special_tokens=True)


@operation("tokenizer.decode", skips=True, default=True, ends_at_eos=True)
def decode_by_default(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids)


@operation("tokenizer.special_id")
def special_id(tokenizer: Any, name: str) -> int | None:
    if name not in tokenizer.special_tokens:
        raise NotImplementedError(f"the table of special tokens does not list {name}")
    return tokenizer.special_tokens[name]


@operation("tokenizer.pad_id")
def pad_id(tokenizer: Any, _: Any) -> int:
    return tokenizer.pad_id


@operation("tokenizer.stops_on")
def stops_on(tokenizer: Any, id: int) -> bool:
    return id in tokenizer.stop_tokens


@operation("tokenizer.chat", own_format=True)
def encode_messages(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    from torchtune.data import Message

    return tokenizer({"messages": [Message(**message) for message in messages]}, inference=True)["tokens"]


@operation("tokenizer.chat", own_format=True, when=is_llama3, replaces=encode_messages)
def encode_for_inference(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    from torchtune.data import Message

    turns = [Message(**message) for message in [*messages, {"role": "assistant", "content": ""}]]
    return tokenizer({"messages": turns}, inference=True)["tokens"]
