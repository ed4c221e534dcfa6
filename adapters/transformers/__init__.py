"""Hugging Face transformers."""

from pathlib import Path

from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.shared import client

ADAPTER = Adapter(
    "transformers",
    "pip install transformers torch",
    module="transformers",
    requirements=("transformers", "torch", "tokenizers", "jinja2", "protobuf", "sentencepiece"),
    borrows=(client,),
    extras=("serving",),
    hidden_packages=("torchao",),
    gaps=Path(__file__).with_name("gaps.toml"),
)
