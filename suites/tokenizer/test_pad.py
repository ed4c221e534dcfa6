"""The pad token that a runtime's tokenizer actually uses."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.facts import declared_special_token_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Failure, Given, Loaded, default_failure_summary, rule
from llm_conformance.suites.shared.relations import id_in_ranges, ids_as_ranges


@rule("pad.no_collision", {"effective pad": "name"})
def test_pad_id_is_not_an_ordinary_token(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """The pad id is within the vocabulary, and is never the id of ordinary text. This is checked on the id
    that the tokenizer actually uses, after the runtime's own fallback.
    """
    operation = tokenizer.operation(Tokenizer.pad_id)
    declared_name = operation.traits["reads_config"] and model.token("pad")
    if (pad := operation("pad")) in (None, -1) and not declared_name:  # -1 also means no pad
        raise Unsupported("the model has no pad token, and the runtime does not substitute one")

    non_text_ids = [id for id in range(vocabulary.rows) if id not in vocabulary.pieces]
    declared = declared_special_token_ids(model, "pad")
    if name := model.token("pad"):
        declared += [lookup(name) for lookup in tokenizer.operations(Tokenizer.special_id)]
    if pad is not None and pad in declared and pad not in non_text_ids:
        raise Unsupported(
            "the unsuitable pad token comes from the model's files and not from the runtime; run with "
            "--runtime files for details"
        )
    eos_ids = [id for id in declared_special_token_ids(model, "eos") if id not in declared]

    def explain(failure: Failure) -> str:
        if failure.raised:
            return default_failure_summary(failure)
        if failure.actual is None:
            return (
                f"The model's files set the pad token to {declared_name}, but the runtime has no pad token."
            )
        fallback = f"The runtime falls back to id {failure.actual} as the pad token"
        token = vocabulary.token_text(failure.actual)
        if failure.actual in eos_ids:
            return f"{fallback}, which is the EOS token {token}. Code that removes padding also removes EOS."
        if failure.actual in vocabulary.pieces:
            return f"{fallback}, which is the ordinary text {token!r}. That text will be masked or dropped."
        return f"{fallback}, which is outside the model's vocabulary."

    check.that(
        "effective pad",
        operation,
        lambda _: ids_as_ranges(id for id in non_text_ids if id not in eos_ids),
        Given(["pad"]),
        relation=id_in_ranges,
        warn=lambda failure: failure.actual in eos_ids,
        explain=explain,
    )
