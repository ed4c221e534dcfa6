"""The tokenizer of ExLlamaV3."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.protocol import Adapter, Context, Load, operation, provides
from llm_conformance.adapters.shared import exllama
from llm_conformance.adapters.shared.exllama import import_without_cuda

if TYPE_CHECKING:
    from exllamav3.tokenizer import Tokenizer

    from llm_conformance.adapters.values import (
        Messages,
    )
    from llm_conformance.fixtures.model import Model

ADAPTER = Adapter(
    "exllamav3",
    "pip install exllamav3  (Linux)",
    module="exllamav3",
    requirements=("exllamav3", "torch", "tokenizers", "transformers"),
    borrows=(exllama,),
    gaps=Path(__file__).with_name("gaps.toml"),
    notes=(exllama.MOCKED_CUDA_NOTE,),
)


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    return Load(load_tokenizer, {"folder": exllama.model_folder(model)}, theirs=True)


def load_tokenizer(folder: Path) -> Tokenizer:
    import_without_cuda("exllamav3", "model")
    from exllamav3.model.config import Config
    from exllamav3.tokenizer import Tokenizer

    # Config.from_directory would import CUDA kernels. The base class is enough for the token ids.
    Config.arch_string = json.loads((folder / "config.json").read_bytes())["architectures"][0]
    return Tokenizer(Config(str(folder), {}))


def can_apply_chat_template(tokenizer: Tokenizer) -> bool:
    """Whether a chat template can be applied without remote code, for which transformers would prompt."""
    config, template_file = (
        tokenizer.tokenizer_config_dict,
        Path(tokenizer.config.directory, "chat_template.jinja"),
    )
    return ("chat_template" in config or template_file.exists()) and "auto_map" not in config


def model_has_usable_chat_template(model: Model) -> bool:
    return bool(model.tokenizer_config.get("chat_template")) and "auto_map" not in model.tokenizer_config


@operation(roles.Tokenizer.stops_on, calls="Config.eos_token_id_list", reads_config=True)
def stops_on(tokenizer: Tokenizer, id: int) -> bool:
    """Whether generation stops on this token id."""
    return id in tokenizer.config.eos_token_id_list


@operation(roles.Tokenizer.chat, when=can_apply_chat_template, expected=model_has_usable_chat_template)
def hf_chat_template(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    return tokenizer.hf_chat_template(messages)[0].tolist()
