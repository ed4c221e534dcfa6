"""Helpers for runtimes that have one tokenizer class per model family, with hard-coded special tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.protocol import SPLITS, Limit

if TYPE_CHECKING:
    from llm_conformance.fixtures.assets import Asset
    from llm_conformance.fixtures.model import Model


def llama3_limits(source: str) -> tuple[Limit, ...]:
    runtime = source.partition("/")[0]
    description = (
        f"{runtime} splits runs over 25,000 characters and texts over 400,000 before encoding, "
        "so for such inputs only the decoded text is checked, not the ids"
    )
    return (Limit(SPLITS, {"run": 25_000, "text": 400_000}, description, source),)


def standard_rank_file(model: Model, family: str) -> Asset | None:
    """The family's tiktoken rank file from Meta's package, or None if the model has another vocabulary."""
    from llm_conformance.fixtures.families import KNOWN_TOKENIZERS
    from llm_conformance.fixtures.vocabulary import matching_llama_models_rank_file

    if (ranks := matching_llama_models_rank_file(model)) != KNOWN_TOKENIZERS[family].file:
        return None
    require_standard_tokens(model, family)
    return ranks


def require_standard_tokens(model: Model, family: str) -> None:
    """Raise Unsupported if the model adds tokens, since the family's tokenizer class cannot know them."""
    from llm_conformance.fixtures.families import KNOWN_TOKENIZERS
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    standard = KNOWN_TOKENIZERS[family]
    names, rows = [*standard.control_tokens, *standard.other_hard_coded_special_tokens], standard.rows
    vocabulary = vocabulary_of(model)
    extra_tokens = [
        token.text for token in vocabulary.added.values() if not token.reserved and token.text not in names
    ]
    if extra_tokens or vocabulary.rows > rows:
        addition = extra_tokens[0] if extra_tokens else f"{vocabulary.rows - rows} embedding rows"
        raise Unsupported(f"this runtime hard-codes its special tokens, but the model adds {addition}")
