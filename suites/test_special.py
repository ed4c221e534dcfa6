"""Special tokens: their ids, their stability in text, BOS and EOS, and stopping."""

from llm_conformance.fixtures.vocabulary import Vocabulary
from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import NO_CLAIM
from llm_conformance.harness.rules import rule
from llm_conformance.harness.runtime import Subject
from llm_conformance.harness.sources import Given


@rule("special.ids")
def test_ids(tokenizer: Subject, vocabulary: Vocabulary, check: Check) -> None:
    """Each named control token has the id that the model's tokenizer file gives it."""
    check.that(
        "named tokens",
        tokenizer.way("special_id"),
        lambda name: vocabulary.controls.get(name, NO_CLAIM),
        Given(list(vocabulary.controls)),
        explain=lambda f: (
            f"{f.input} is {f.expected} in the model's files, and {f.actual} in this runtime. "
            "The model will be given a token that it was not trained on."
        ),
    )
