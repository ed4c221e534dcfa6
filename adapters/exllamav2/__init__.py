"""The tokenizer of ExLlamaV2."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.protocol import Adapter, Context, Load, operation, provides
from llm_conformance.adapters.shared import exllama
from llm_conformance.adapters.shared.exllama import import_without_cuda

if TYPE_CHECKING:
    from exllamav2.config import ExLlamaV2Config
    from exllamav2.tokenizer.tokenizer import ExLlamaV2Tokenizer

    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "exllamav2",
    "pip install exllamav2  (Linux)",
    module="exllamav2",
    requirements=("exllamav2", "torch", "tokenizers"),
    borrows=(exllama,),
    gaps=Path(__file__).with_name("gaps.toml"),
    notes=(exllama.MOCKED_CUDA_NOTE,),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    return Load(load_tokenizer, {"folder": _folder_if_architecture_is_supported(model, context)}, theirs=True)


@provides(roles.ModelConfig)
def provide_model_config(model: Model, context: Context) -> Load:
    return Load(load_config, {"folder": _folder_if_architecture_is_supported(model, context)}, theirs=True)


def _folder_if_architecture_is_supported(model: Model, context: Context) -> Asset:
    folder, name = exllama.model_folder(model), model.config["architectures"][0]
    if not context.call(supports_architecture, name=name):
        raise Lacks("architecture", name)
    return folder


def supports_architecture(name: str) -> bool:
    """ExLlamaV2 has no list of architectures, and treats an unknown one as Llama."""
    import_without_cuda("exllamav2")
    from exllamav2.architecture import ExLlamaV2ArchParams

    return ExLlamaV2ArchParams(name, {}).arch_string == name


def load_config(folder: Path) -> ExLlamaV2Config:
    import_without_cuda("exllamav2")
    from exllamav2.config import ExLlamaV2Config

    config = ExLlamaV2Config()
    config.model_dir = str(folder)
    config.prepare(no_tensors=True)
    return config


def load_tokenizer(folder: Path) -> ExLlamaV2Tokenizer:
    config = load_config(folder)
    from exllamav2.tokenizer.tokenizer import ExLlamaV2Tokenizer

    return ExLlamaV2Tokenizer(config)


@operation(roles.ModelConfig.read, calls="ExLlamaV2Config")
def read_setting(config: ExLlamaV2Config, name: str) -> Any:
    return {
        "rope_theta": config.rotary_embedding_base,
        "sliding_window": getattr(config, "sliding_window", None),
        "bos_token_id": config.bos_token_id,
        "pad_token_id": config.pad_token_id,
    }.get(name)
