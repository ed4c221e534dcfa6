"""Differences in decoded text that are allowed, because the model's files ask for them."""

import re
from collections.abc import Callable
from typing import Any

from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import ClaimOptions, Failure, default_failure_summary

_SPACES_REMOVED_BY_CLEANUP = re.compile(r" +(?=[.?!,']|n't)|(?<=') +")


def claim_options_for_decoded_text(
    model: Model, *, may_drop_space: bool = False, also_allow: Callable[[Any, str], bool] | None = None
) -> ClaimOptions:
    """The options for a claim that compares decoded text.

    With `may_drop_space`, a leading space may be missing. `also_allow(input, actual)` accepts other
    differences.
    """
    vocabulary = vocabulary_of(model)
    cleans_up = model.tokenizer_config.get("clean_up_tokenization_spaces")

    def matches(actual: str, expected: str) -> bool:
        if not vocabulary.adds_prefix_space:  # compiling a pattern for each text is slow
            return actual == expected or (may_drop_space and f" {actual}" == expected)
        pieces = _split_at_optional_spaces(vocabulary, expected, may_drop_space)
        return re.fullmatch(" ?".join(map(re.escape, pieces)), actual) is not None

    def valid_outputs(failure: Failure) -> list[Any]:
        """A runtime treats all added tokens alike, so the mixed forms are left out."""
        if not isinstance(expected := failure.expected, str):
            return [expected]
        without_spaces = "".join(_split_at_optional_spaces(vocabulary, expected, may_drop_space))
        forms = [expected, expected.removeprefix(" "), without_spaces, f" {expected}", f" {without_spaces}"]
        return [form for form in dict.fromkeys(forms) if matches(form, expected)]

    def allows(input: Any, actual: str, expected: str) -> bool:
        return matches(actual, expected) or bool(also_allow and also_allow(input, actual))

    def is_cleaned_up(failure: Failure) -> bool:
        actual, expected = failure.actual, failure.expected
        if failure.raised or not cleans_up:
            return False
        return len(actual) < len(expected) and matches(_clean_up_spaces(actual), _clean_up_spaces(expected))

    def explain(failure: Failure) -> str:
        if not is_cleaned_up(failure):
            return default_failure_summary(failure)
        return (
            "Decoding removes spaces before punctuation, because clean_up_tokenization_spaces is true in "
            "tokenizer_config.json. That alters code and exact quotations. Set it to false."
        )

    return {"allows": allows, "valid_outputs": valid_outputs, "warn": is_cleaned_up, "explain": explain}


def _clean_up_spaces(text: str) -> str:
    return _SPACES_REMOVED_BY_CLEANUP.sub("", text)


def _split_at_optional_spaces(vocabulary: Vocabulary, text: str, may_drop_space: bool) -> list[str]:
    """A prefix space is optional at the start and after each added token. The pieces omit those spaces."""
    pieces = [""]
    if may_drop_space and text.startswith(" "):
        pieces, text = ["", ""], text[1:]
    parts = re.split(f"({vocabulary.added_token_regex.pattern}) ?", text)
    return pieces + ["".join(parts[index : index + 2]) for index in range(0, len(parts), 2)]
