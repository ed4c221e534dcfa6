"""Which models are compared with which source."""

from dataclasses import dataclass

from llm_conformance.adapters.errors import CannotJudge, Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.weights import read_weights
from llm_conformance.suites.shared.files.weights import (
    PLACEHOLDER_WEIGHTS_SKIP_REASON,
    has_placeholder_weights,
)

NO_SOURCE = (
    "give --source MODEL, or --gguf, to compare a conversion or a merge with the model that it came from"
)


@dataclass(frozen=True)
class Pair:
    model: Model  # a folder or a GGUF
    original: Model  # the source, or the base of its adapter
    adapter: Model | None
    parameter: str  # selects `original` among the model's files: "source", "base" or "" for its own folder


def pairs_of(model: Model) -> list[Pair]:
    """The model with its --source, and its --gguf with the model's own folder."""
    pairs = []
    if source := model.source:
        if not source.is_adapter:
            pairs.append(Pair(model, source, None, "source"))
        elif model.base:
            pairs.append(Pair(model, model.base, source, "base"))
    if model.conversion and model.conversion is not model:
        pairs.append(Pair(model.conversion, model, None, ""))
    if not pairs:
        raise Unsupported(NO_SOURCE)
    return pairs


def require_weights(pair: Pair) -> None:
    """A --source was asked for, so a comparison that is impossible must not let the run pass."""
    problem = CannotJudge if pair.parameter else Unsupported
    for model in (pair.original, pair.model):
        if not model.weights_fetched:
            raise Unsupported("the weights of a model on the Hub are downloaded only with --real-weights")
        if model.is_adapter or not read_weights(model).tensors:
            what = (
                "is an adapter, not a whole model"
                if model.is_adapter
                else "has no weights in safetensors or GGUF"
            )
            raise problem(f"{'the GGUF' if model.is_gguf_only else model.name} {what}")
    if not pair.parameter and has_placeholder_weights(pair.model, pair.original):
        raise Unsupported(PLACEHOLDER_WEIGHTS_SKIP_REASON)
