"""A runtime tokenizes as the model's own file does."""

from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Role, Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Given, Loaded, Pipeline, Source, Sweep, rule
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.template import chat_operations, renderer
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import ids_of, text_of
from llm_conformance.suites.tokenizer.allowances import decoding


@rule("agreement.encode", {"ordinary text": "text", "special tokens": "text", "batches": "texts"})
def test_encode(tokenizer: Loaded, oracle: Oracle, vocabulary: Vocabulary, check: Check) -> None:
    """A runtime gives the ids that the model's own tokenizer file gives. It does so for generated text, for
    every vocabulary entry, across Unicode, and in batches as alone.
    """
    oracle = oracle.apart_from(tokenizer.runtime.path)
    main, *others = tokenizer.operations(Tokenizer.encode, adds=False)
    swept = [
        sweeps.seams(vocabulary, check.effort),
        *sweeps.entries(vocabulary, check.effort, main.traits["remote"]),
    ]
    generated = texts.texts(vocabulary)
    check.that("ordinary text", main, ids_of(oracle), *swept, sweeps.unicode(check.effort), generated)
    check.that("ordinary text", others, ids_of(oracle), generated)

    for operation in tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False):
        named = [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)]
        check.that("special tokens", operation, ids_of(oracle, operation.traits["parses"]), *named)

    for batch in tokenizer.operations(Tokenizer.encode_batch):
        single = next(iter(tokenizer.operations(Tokenizer.encode, adds=False, parses=True)), main)
        alone = Pipeline(tokenizer).then(steps.one_by_one, call=single.function)
        check.that("batches", batch, alone, texts.batches_of_texts(vocabulary))


@rule("agreement.decode", {"ordinary ids": "ids", "special ids": "ids", "batches": "id lists"})
def test_decode(
    tokenizer: Loaded, oracle: Oracle, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime gives the text that the model's own tokenizer file gives. It does so for all ids that form
    valid UTF-8, in batches as alone.
    """
    oracle = oracle.apart_from(tokenizer.runtime.path)
    allowed = decoding(model, trims=vocabulary.trims)
    ordinary = [sweeps.id_seams(vocabulary), texts.id_lists(vocabulary)]
    check.that("ordinary ids", tokenizer.operations(Tokenizer.decode), text_of(oracle), *ordinary, **allowed)

    decode = tokenizer.operation(Tokenizer.decode, skips=False)
    named = [sweeps.id_neighbours(vocabulary), texts.id_lists_with_names(vocabulary)]
    check.that("special ids", decode, text_of(oracle), *named, **allowed)

    for batch in tokenizer.operations(Tokenizer.decode_batch):
        single = tokenizer.operation(Tokenizer.decode, skips=batch.traits["skips"])
        alone = Pipeline(tokenizer).then(steps.one_by_one, call=single.function)
        check.that("batches", batch, alone, texts.batches_of_id_lists(vocabulary))


@rule(
    "agreement.save_load",
    {
        "encode after reloading": "text",
        "decode after reloading": "ids",
        "chat after reloading": "messages",
        "pad_id after reloading": "name",
    },
)
def test_save_load(
    reloaded: Loaded, tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A tokenizer that was used, saved and loaded again behaves as it did."""
    inputs: dict[Role[Any, Any], list[Source]] = {
        Tokenizer.encode: [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)],
        Tokenizer.decode: [texts.id_lists_with_names(vocabulary)],
        Tokenizer.chat: [Sweep(partial(_accepted_chats, files, model))],
        Tokenizer.pad_id: [Given(["pad"])],
    }
    for role, sources in inputs.items():
        chats = role is Tokenizer.chat
        for operation in (
            chat_operations(tokenizer, role, files, model) if chats else tokenizer.operations(role)
        ):
            if not operation.traits.get("refuses_special"):
                check.that(
                    f"{role.name} after reloading", Pipeline(reloaded, operation.steps), operation, *sources
                )


def _accepted_chats(files: Loaded, model: Model) -> list[Messages]:
    """Where the template refuses a chat, a runtime must too."""
    try:
        render = renderer(files, model)
    except Unsupported:
        return []
    return [chat for chat in sweeps.plain_chats().members() if isinstance(render(chat), str)]
