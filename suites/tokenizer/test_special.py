"""Special tokens: their ids, their stability in text, BOS and EOS, and stopping."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    Failure,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    Sweep,
    cut,
    plain_summary,
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.template import EXCHANGE, NOT_RENDERED, chat_operations, renderer, turn_end
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import (
    DISPUTED_TOKEN,
    declared_frame,
    optional_oracle,
    settled,
    text_of,
)
from llm_conformance.suites.tokenizer.allowances import decoding

OTHER_MODEL = NotJudged("token-of-another-model", "a stored input names a token of another model")


@rule("special.ids", {"named tokens": "text"})
def test_ids(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """Each named control token has the id that the model's tokenizer file gives it."""
    check.that(
        "named tokens",
        tokenizer.operation(Tokenizer.special_id),
        lambda name: vocabulary.controls.get(name, OTHER_MODEL),
        Given(list(vocabulary.controls)),
        explain=lambda f: (
            f"{f.input} is {f.expected} in the model's files, and {f.actual} in this runtime. "
            "The model will be given a token that it was not trained on."
        ),
    )


@rule("special.stable", {"parsing on": "text", "parsing off": "text"})
def test_stable(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A special token is one id in any context, and plain text with parsing off."""
    controls, oracle = list(vocabulary.controls.values()), optional_oracle(model)

    def specials_in(text: str) -> Any:
        if not settled(vocabulary, text, True):
            return DISPUTED_TOKEN
        # The oracle knows the flags, such as single_word, by which a file limits where a token matches.
        ids = oracle and oracle.encode(text)
        return steps.keep(
            ids or [vocabulary.ids[token.text] for token in vocabulary.added_in(text)], controls
        )

    sources = [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)]
    for operation in (
        tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False) if controls else []
    ):
        pipeline = operation.then(steps.keep, among=controls)
        if operation.traits["parses"]:
            check.that("parsing on", pipeline, specials_in, *sources)
        else:
            # In a few vocabularies the pieces of a token's name merge into the token itself.
            check.that("parsing off", pipeline, lambda text: _unparsed(oracle, text, controls), *sources)


def _unparsed(oracle: Oracle | None, text: str, controls: list[int]) -> list[int]:
    return steps.keep((oracle and oracle.encode(text, parse=False)) or [], controls)


@rule("special.stable", {"skipping": "ids"})
def test_skipping(
    tokenizer: Loaded, oracle: Oracle, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Skipping removes the special tokens and nothing else."""
    operations = tokenizer.operations(Tokenizer.decode, skips=True)
    operations = [operation for operation in operations if not operation.traits["ends_at_eos"]] or operations
    encoded = [ids for text in texts.near_misses(vocabulary) if (ids := oracle.encode(text))]
    lookalikes = Sweep(lambda: encoded, shrinker=cut)
    sources = [sweeps.id_neighbours(vocabulary), texts.id_lists_with_names(vocabulary), lookalikes]
    allowed = decoding(model, trims=vocabulary.trims)
    check.that("skipping", operations, text_of(oracle, skip=True), *sources, **allowed)


@rule("special.bos", {"raw text": "text"})
def test_bos(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """Each text gets BOS and EOS exactly once, as the files declare or the caller asks."""
    sources = [
        Sweep(lambda: ["", "a", " ", "\n"]),
        texts.texts(vocabulary, 200),
        texts.texts_with_names(vocabulary),
    ]
    for operation in tokenizer.operations(Tokenizer.encode):
        if operation.traits["adds"]:
            bare = tokenizer.operation(Tokenizer.encode, adds=False, parses=operation.traits["parses"])
            before, after = (
                declared_frame(model)
                if operation.traits["adds"] == "declared"
                else _asked_for(operation, model)
            )
            check.that("raw text", operation, bare.then(steps.surround, before=before, after=after), *sources)


def _asked_for(operation: Pipeline, model: Model) -> tuple[list[int], list[int]]:
    """The frame of a call that asks for BOS or EOS. Where the files name several, the runtime may pick."""
    used, sides = operation("a"), []
    for role in ("bos", "eos"):
        ids = declared_ids(model, role) if operation.traits["adds"] in (role, "both") else []
        if operation.traits["adds"] in (role, "both") and not ids:
            raise Unsupported(f"the model has no {role.upper()} token to ask for")
        sides.append(([id for id in ids if isinstance(used, list) and id in used] or ids)[:1])
    return sides[0], sides[1]


@rule("special.bos", {"chat": "messages"})
def test_chat_bos(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """On the runtime's own chat path, a prompt begins with the template's one BOS, and never with two."""
    operations, render = chat_operations(tokenizer, Tokenizer.chat, files, model), renderer(files, model)
    name = model.token("bos") or ""
    opening = str(render(EXCHANGE[:1]))
    if name not in vocabulary.ids or opening.startswith(name * 2):
        return
    counts = [1] if opening.startswith(name) else [0, 1]
    check.that(
        "chat",
        [operation.then(steps.count_leading, id=vocabulary.ids[name]) for operation in operations],
        lambda messages: counts if isinstance(render(messages), str) else NOT_RENDERED,
        sweeps.plain_chats(),
        relation=one_of,
        explain=lambda f: f"The chat prompt should begin with one {name}, and begins with {f.actual}.",
    )


@rule("special.stop", {"end of turn": "id"})
def test_stop(tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """The token that ends an assistant's turn is among those on which the runtime stops."""
    stops_on, end = tokenizer.operation(Tokenizer.stops_on), turn_end(files, model, vocabulary)
    if end not in _stop_ids(model) and stops_on(end) is False:
        raise Unsupported("the model's own config does not stop on the end of a turn; see the files runtime")
    check.that(
        "end of turn",
        stops_on,
        lambda id: id == end or OTHER_MODEL,
        Given([end]),
        explain=_on_a_wrong_answer(
            lambda _: (
                f"Assistant turns end with {vocabulary.show(end)} ({end}), and the model's files stop on it, "
                "but this runtime does not. The model will run on past its answer."
            )
        ),
    )


@rule("special.stop", {"declared stops": "id"})
def test_declared_stops(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A runtime that takes its stop tokens from the model's config stops on all of them."""
    declared = _stop_ids(model)
    check.that(
        "declared stops",
        tokenizer.operations(Tokenizer.stops_on, reads_config=True),
        lambda id: id in declared or OTHER_MODEL,
        Given(declared),
        explain=_on_a_wrong_answer(
            lambda id: f"The model's config stops on {vocabulary.show(id)} ({id}), but this runtime does not."
        ),
    )


@rule("special.stop", {"ordinary text": "id"})
def test_goes_on(tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """It does not stop on a word."""
    words = (
        id for id, text in vocabulary.words.items() if text.isascii() and text.isalpha() and len(text) > 2
    )
    for word in islice((id for id in words if id not in declared_ids(model, "eos")), 1):
        for operation in tokenizer.operations(Tokenizer.stops_on):
            check.control(
                "ordinary text",
                operation,
                lambda _: False,
                word,
                explain=_on_a_wrong_answer(lambda id: f"Generation stops on {vocabulary.show(id)!r} ({id})."),
            )


def _on_a_wrong_answer(say: Callable[[int], str]) -> Callable[[Failure], str]:
    return lambda failure: plain_summary(failure) if failure.raised else say(failure.input)


def _stop_ids(model: Model) -> list[int]:
    ids = (model.generation_config or model.text_config).get("eos_token_id")
    return [id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
