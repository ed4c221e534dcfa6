"""Ways in which a decoded text may differ from the expected one because the model's files say so."""

import re
from collections.abc import Callable
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import Failure, Status, plain_summary

_CLEANED_UP = re.compile(r" +(?=[.?!,']|n't)|(?<=') +")


def decoding(
    model: Model, *, trims: bool = False, also: Callable[[Failure], bool] | None = None
) -> dict[str, Any]:
    """The `grade` and `explain` of a claim on decoded text.

    With `trims`, a leading space may be dropped. `also` accepts further differences.
    """
    vocabulary = vocabulary_of(model)
    cleans_up = model.tokenizer_config.get("clean_up_tokenization_spaces")

    def same(actual: str, expected: str) -> bool:
        return re.fullmatch(_with_optional_spaces(vocabulary, expected, trims), actual) is not None

    def grade(failure: Failure) -> Status:
        actual, expected = failure.actual, failure.expected
        if failure.raised:
            return Status.FAIL
        if same(actual, expected) or (also and also(failure)):
            return Status.PASS
        if cleans_up and len(actual) < len(expected) and same(_clean(actual), _clean(expected)):
            return Status.WARN
        return Status.FAIL

    def explain(failure: Failure) -> str:
        if failure.status is not Status.WARN:
            return plain_summary(failure)
        return (
            "Spaces before punctuation are dropped, as clean_up_tokenization_spaces in tokenizer_config.json "
            "asks. That alters code and exact quotations. Set it to false."
        )

    return {"grade": grade, "explain": explain}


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
