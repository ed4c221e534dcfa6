"""The pad token, as a runtime's tokenizer ends up with it."""

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Failure, Given, Loaded, plain_summary, rule
from llm_conformance.suites.shared.relations import as_ranges, in_ranges


@rule("pad.no_collision", {"effective pad": "name"})
def test_pad(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """The pad is in range, and is never an id of ordinary text. It is the one that the tokenizer uses, after
    the runtime's own fallback.
    """
    operation = tokenizer.operation(Tokenizer.pad_id)
    named = operation.traits["reads_config"] and model.token("pad")
    if (pad := operation("pad")) in (None, -1) and not named:  # -1 is the usual way to say so
        raise Unsupported("the runtime has no pad for this model, and falls back on none")

    free = [id for id in range(vocabulary.rows) if id not in vocabulary.pieces]
    declared = declared_ids(model, "pad")
    if name := model.token("pad"):
        declared += [lookup(name) for lookup in tokenizer.operations(Tokenizer.special_id)]
    if pad is not None and pad in declared and pad not in free:
        raise Unsupported("the runtime takes the pad that the model's files name; see the files runtime")
    stops = [id for id in declared_ids(model, "eos") if id not in declared]

    def explain(failure: Failure) -> str:
        if failure.raised:
            return plain_summary(failure)
        if failure.actual is None:
            return f"The model's files name {named} as the pad, and the runtime has none."
        falls_back = f"The runtime falls back on id {failure.actual} as its pad"
        shown = vocabulary.show(failure.actual)
        if failure.actual in stops:
            return f"{falls_back}, which is the end token {shown}. Whatever strips pads loses it too."
        if failure.actual in vocabulary.pieces:
            return f"{falls_back}, which is the text {shown!r}. That text will be masked or dropped."
        return f"{falls_back}, for which the model has no row."

    check.that(
        "effective pad",
        operation,
        lambda _: as_ranges(id for id in free if id not in stops),
        Given(["pad"]),
        relation=in_ranges,
        warn=lambda failure: failure.actual in stops,
        explain=explain,
    )
