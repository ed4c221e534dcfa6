"""For runtimes that have a tokenizer class per model family, with the special tokens built in."""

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
        f"{runtime} cuts runs over 25,000 characters, and texts at 400,000: there only the text is judged"
    )
    return (Limit(SPLITS, {"run": 25_000, "text": 400_000}, description, source),)


def stock_ranks(model: Model, family: str) -> Asset | None:
    """The family's rank file in Meta's package, if that is the model's vocabulary."""
    from llm_conformance.fixtures.families import TOKENIZERS
    from llm_conformance.fixtures.vocabulary import packaged_ranks

    if (ranks := packaged_ranks(model)) != TOKENIZERS[family].file:
        return None
    require_stock_tokens(model, family)
    return ranks


def require_stock_tokens(model: Model, family: str) -> None:
    """A model that brings tokens of its own is not what the family's class is for."""
    from llm_conformance.fixtures.families import TOKENIZERS
    from llm_conformance.fixtures.vocabulary import vocabulary_of

    stock = TOKENIZERS[family]
    names, rows = [*stock.control_tokens, *stock.other_tokens], stock.rows
    vocabulary = vocabulary_of(model)
    own = [
        token.text for token in vocabulary.added.values() if not token.reserved and token.text not in names
    ]
    if own or vocabulary.rows > rows:
        adds = own[0] if own else f"{vocabulary.rows - rows} rows"
        raise Unsupported(f"this runtime has the family's special tokens built in, and the model adds {adds}")
