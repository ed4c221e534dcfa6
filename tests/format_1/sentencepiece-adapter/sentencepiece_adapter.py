"""Google's SentencePiece library as a runtime. docs/adapters.md walks through this file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import Adapter, Context, Load, Unsupported, operation, provides

if TYPE_CHECKING:
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "sentencepiece",
    install="pip install sentencepiece",
    module="sentencepiece",
    requirements=("sentencepiece",),
)


@provides("tokenizer")
def tokenizer_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.tokenizer_files import sentencepiece_file

    if (file := sentencepiece_file(model)) is None:
        raise Unsupported("the model has no SentencePiece file")
    return Load(load, {"file": file}, theirs=True)


def load(file: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(model_file=str(file))


@operation("tokenizer.encode", default=True)
def encode(processor: Any, text: str) -> list[int]:
    return processor.encode(text)


@operation("tokenizer.encode", adds="bos")
def encode_with_bos(processor: Any, text: str) -> list[int]:
    return processor.encode(text, add_bos=True)


@operation("tokenizer.decode", default=True)
def decode(processor: Any, ids: list[int]) -> str:
    return processor.decode(ids)
