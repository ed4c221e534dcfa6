"""Sorts properties into the few areas by which the page groups its tables."""

from enum import StrEnum


class Area(StrEnum):
    """Each value is a heading."""

    SERVER = "Server API and tools"
    GENERATION = "Generation and cache"
    TOKENIZER = "Tokenizer and chat"
    FILES = "Weights and base model"
    OTHER = "Other"


# By property id, or else by suite (the part of the id before the dot).
AREAS = {
    **dict.fromkeys(["serve", "tools"], Area.SERVER),
    **dict.fromkeys(
        ["cache", "generate", "packing", "source.logits", "pad.batch", "weights.input_only_ids"],
        Area.GENERATION,
    ),
    **dict.fromkeys(["agreement.logits", "agreement.config"], Area.GENERATION),
    **dict.fromkeys(["roundtrip", "agreement", "special", "pad", "chat"], Area.TOKENIZER),
    **dict.fromkeys(["weights", "base", "source"], Area.FILES),
}


def area_of(property_id: str) -> Area:
    return AREAS.get(property_id) or AREAS.get(property_id.partition(".")[0], Area.OTHER)
