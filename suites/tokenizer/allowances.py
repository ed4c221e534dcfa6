"""Ways in which a decoded text may differ from the expected one because the model's files say so."""

import re
from collections.abc import Callable
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import ClaimOptions, Failure, plain_summary

_CLEANED_UP = re.compile(r" +(?=[.?!,']|n't)|(?<=') +")


def decoding(
    model: Model, *, trims: bool = False, also: Callable[[Any, str], bool] | None = None
) -> ClaimOptions:
    """The options of a claim on decoded text.

    With `trims`, a leading space may be dropped. `also(input, actual)` accepts further differences.
    """
    vocabulary = vocabulary_of(model)
    cleans_up = model.tokenizer_config.get("clean_up_tokenization_spaces")

    def same(actual: str, expected: str) -> bool:
        return re.fullmatch(_with_optional_spaces(vocabulary, expected, trims), actual) is not None

    def allows(input: Any, actual: str, expected: str) -> bool:
        return same(actual, expected) or bool(also and also(input, actual))

    def is_cleaned_up(failure: Failure) -> bool:
        actual, expected = failure.actual, failure.expected
        if failure.raised or not cleans_up:
            return False
        return len(actual) < len(expected) and same(_clean(actual), _clean(expected))

    def explain(failure: Failure) -> str:
        if not is_cleaned_up(failure):
            return plain_summary(failure)
        return (
            "Spaces before punctuation are dropped, as clean_up_tokenization_spaces in tokenizer_config.json "
            "asks. That alters code and exact quotations. Set it to false."
        )

    return {"allows": allows, "warn": is_cleaned_up, "explain": explain}


def _clean(text: str) -> str:
    return _CLEANED_UP.sub("", text)


def _with_optional_spaces(vocabulary: Vocabulary, text: str, trims: bool) -> str:
    """A pattern for the text in which a dummy space, at the start or after an added token, may come or go."""
    lead = " ?" if vocabulary.dummy_space else ""
    pattern = " ?" * (trims and text.startswith(" ")) + lead
    rest = text.removeprefix(" ") if trims else text
    if not vocabulary.dummy_space:
        return pattern + re.escape(rest)
    first, *others = re.split(f"({vocabulary.added_pattern.pattern}) ?", rest)
    ends = [re.escape(part) + " ?" * (index % 2 == 0) for index, part in enumerate(others)]
    return pattern + re.escape(first) + "".join(ends)
