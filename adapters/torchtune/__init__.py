"""PyTorch's fine-tuning library."""

from pathlib import Path

from llm_conformance.adapters import ports
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.shared.builtin_tokens import llama3_limits

ADAPTER = Adapter(
    "torchtune",
    "pip install torchtune torch 'torchao<0.18'",
    module="torchtune",
    requirements=("torchtune", "torch", "torchao", "tiktoken"),
    environ={"TIKTOKEN_CACHE_DIR": ""},  # tiktoken's cache is keyed by path, so it could be stale
    borrows=(ports,),
    gaps=Path(__file__).with_name("gaps.toml"),
    limits=llama3_limits("torchtune/modules/transforms/tokenizers/_tiktoken.py"),
)
