"""The tokenizer of ExLlamaV2."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Context, Load, provides
from llm_conformance.adapters.shared import exllama
from llm_conformance.adapters.shared.exllama import import_without_cuda

if TYPE_CHECKING:
    from exllamav2.tokenizer.tokenizer import ExLlamaV2Tokenizer

    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "exllamav2",
    "pip install exllamav2  (Linux)",
    module="exllamav2",
    requirements=("exllamav2", "torch", "tokenizers"),
    borrows=(exllama,),
    preload=("torch",),
    notes=(exllama.ON_A_CPU,),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    return Load(load, {"folder": exllama.model_folder(model)}, theirs=True)


def load(folder: Path) -> ExLlamaV2Tokenizer:
    import_without_cuda("exllamav2")
    from exllamav2.config import ExLlamaV2Config
    from exllamav2.tokenizer.tokenizer import ExLlamaV2Tokenizer

    config = ExLlamaV2Config()
    config.model_dir = str(folder)
    config.prepare(no_tensors=True)
    return ExLlamaV2Tokenizer(config)
