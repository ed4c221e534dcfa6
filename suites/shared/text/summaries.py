"""Helpers for wording the summary of a tokenizer or chat finding."""

from collections.abc import Callable

from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Failure, default_failure_summary

MAX_TOKENS_SHOWN = 12


def explain_wrong_output(describe: Callable[[Failure], str]) -> Callable[[Failure], str]:
    """An `explain` option that uses `describe` for a wrong output, and the default for an exception."""
    return lambda failure: default_failure_summary(failure) if failure.raised else describe(failure)


def format_token_list(vocabulary: Vocabulary, ids: list[int]) -> str:
    """The tokens' texts, quoted. An id that has no token is shown as a number."""
    shown = [repr(text) if (text := vocabulary.token_text(id)) else str(id) for id in ids[:MAX_TOKENS_SHOWN]]
    if len(ids) > MAX_TOKENS_SHOWN:
        shown.append("...")
    return " ".join(shown) or "none"
