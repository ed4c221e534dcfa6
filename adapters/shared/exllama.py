"""Shared by ExLlamaV2 and V3: their tokenizers have the same interface, and importing either needs CUDA."""

from __future__ import annotations

import importlib.util
import sys
import types
from typing import TYPE_CHECKING, Any
from unittest import mock

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import operation

if TYPE_CHECKING:
    from exllamav3.tokenizer import Tokenizer

    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model

MOCKED_CUDA_NOTE = "ExLlama's real tokenizer ran on the CPU, with its compiled CUDA extension mocked."


def model_folder(model: Model) -> Asset:
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    if model.folder is None or not (model.file("tokenizer.json") and model.config.get("architectures")):
        raise Unsupported("ExLlama needs tokenizer.json, and a config.json that names the architecture")
    if model.config.get("is_encoder_decoder") or not model.config["architectures"][0].endswith(
        ("CausalLM", "LMHeadModel", "ConditionalGeneration")
    ):
        raise Unsupported("ExLlama supports only decoder-only language models")
    vocabulary_of(model)  # raises if the tokenizer file is unreadable, which is not the runtime's fault
    return model.folder


def import_without_cuda(package: str, *subpackages: str) -> None:
    """Bypass the __init__ files, which compile the CUDA extension. The tokenizer never calls it."""
    spec: Any = importlib.util.find_spec(package) if package not in sys.modules else None
    if spec:
        for parts in [[], *([name] for name in subpackages)]:
            module = sys.modules[".".join([package, *parts])] = types.ModuleType(package)
            module.__path__ = ["/".join([*spec.submodule_search_locations, *parts])]
    sys.modules.setdefault(f"{package}.ext", mock.MagicMock())


@operation(roles.Tokenizer.encode, parses=True)
def encode_special(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, encode_special_tokens=True)[0].tolist()


@operation(roles.Tokenizer.encode, default=True)
def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text)[0].tolist()


@operation(roles.Tokenizer.encode, adds="both")
def encode_with_bos_and_eos(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_bos=True, add_eos=True)[0].tolist()


@operation(roles.Tokenizer.encode_batch)
def encode_batch(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    ids, offsets = tokenizer.encode(texts, encode_special_tokens=True, return_offsets=True)
    return [row[-offset:] for row, offset in zip(ids.tolist(), offsets.tolist(), strict=True)]


@operation(roles.Tokenizer.decode)
def decode_special(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decodes the ids, and keeps the text of special tokens."""
    import torch

    return tokenizer.decode(torch.tensor(ids, dtype=torch.long), decode_special_tokens=True)


@operation(roles.Tokenizer.decode, skips=True, default=True)
def decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    import torch

    return tokenizer.decode(torch.tensor(ids, dtype=torch.long))


@operation(roles.Tokenizer.special_id)
def special_id(tokenizer: Tokenizer, name: str) -> int | None:
    return tokenizer.single_id(name)


@operation(roles.Tokenizer.pad_id)
def pad_token_id(tokenizer: Tokenizer, _: object) -> int | None:
    return tokenizer.pad_token_id
