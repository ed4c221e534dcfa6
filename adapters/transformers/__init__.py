"""Hugging Face transformers."""

from llm_conformance.adapters.protocol import Adapter

ADAPTER = Adapter(
    "transformers",
    "pip install transformers torch",
    module="transformers",
    requirements=("transformers", "torch", "tokenizers", "jinja2"),
    preload=("transformers.models.auto.tokenization_auto", "transformers.generation.utils"),
)
