"""A runtime tokenizes as the model's own file does."""

from functools import partial

from llm_conformance.adapters import steps
from llm_conformance.adapters.protocol import Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import Oracle
from llm_conformance.fixtures.vocabulary import Vocabulary
from llm_conformance.harness.check import Check
from llm_conformance.harness.routes import Route, Subject
from llm_conformance.harness.rules import rule
from llm_conformance.harness.sources import Given, Source, Sweep
from llm_conformance.suites import sweeps, texts
from llm_conformance.suites.allowances import decoding
from llm_conformance.suites.expected import ids_of, text_of
from llm_conformance.suites.template import Messages, renderer


def _require_independence(tokenizer: Subject, oracle: Oracle) -> None:
    if str(oracle.library) == tokenizer.runtime.path:
        raise Unsupported("this very library is the oracle; give a version or --python to judge another copy")


@rule("agreement.encode", {"ordinary text": "text", "special tokens": "text", "batches": "texts"})
def test_encode(tokenizer: Subject, oracle: Oracle, vocabulary: Vocabulary, check: Check) -> None:
    """A runtime gives the ids that the model's own tokenizer file gives: for generated text, for every
    vocabulary entry, across Unicode, and in batches as alone."""
    _require_independence(tokenizer, oracle)
    main, *others = tokenizer.ways("encode", adds=False)
    swept = [
        sweeps.seams(vocabulary, check.effort),
        *sweeps.entries(vocabulary, check.effort, main.trait("remote")),
    ]
    generated = texts.texts(vocabulary)
    check.that("ordinary text", main, ids_of(oracle), *swept, sweeps.unicode(check.effort), generated)
    check.that("ordinary text", others, ids_of(oracle), generated)

    for way in tokenizer.ways("encode", adds=False, refuses_special=False):
        named = [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)]
        check.that("special tokens", way, ids_of(oracle, way.trait("parses")), *named)

    for batch in tokenizer.ways("encode_batch"):
        single = tokenizer.way("encode", adds=False, parses=True)
        alone = Route(tokenizer).then(steps.one_by_one, call=single.function)
        check.that("batches", batch, alone, texts.batches_of_texts(vocabulary))


@rule("agreement.decode", {"ordinary ids": "ids", "special ids": "ids", "batches": "id lists"})
def test_decode(
    tokenizer: Subject, oracle: Oracle, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """For ids that form valid UTF-8, a runtime gives the text that the model's own tokenizer file gives,
    in batches as alone."""
    _require_independence(tokenizer, oracle)
    allowed = decoding(model, trims=vocabulary.dummy_space)
    ordinary = [sweeps.id_seams(vocabulary), texts.id_lists(vocabulary)]
    check.that("ordinary ids", tokenizer.ways("decode"), text_of(oracle), *ordinary, **allowed)

    decode = tokenizer.way("decode", skips=False)
    named = [sweeps.id_neighbours(vocabulary), texts.id_lists_with_names(vocabulary)]
    check.that("special ids", decode, text_of(oracle), *named, **allowed)

    alone = Route(tokenizer).then(steps.one_by_one, call=decode.function)
    check.that("batches", tokenizer.ways("decode_batch"), alone, texts.batches_of_id_lists(vocabulary))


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
    reloaded: Subject, tokenizer: Subject, files: Subject, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A tokenizer that was used, saved and loaded again behaves as it did."""
    inputs: dict[str, list[Source]] = {
        "encode": [sweeps.neighbours(vocabulary), texts.texts_with_names(vocabulary)],
        "decode": [texts.id_lists_with_names(vocabulary)],
        "chat": [Sweep(partial(_accepted_chats, files, model))],
        "pad_id": [Given(["pad"])],
    }
    for role, sources in inputs.items():
        for way in tokenizer.ways(role, refuses_special=False):
            check.that(f"{role} after reloading", Route(reloaded, way.steps), way, *sources)


def _accepted_chats(files: Subject, model: Model) -> list[Messages]:
    """Where the template refuses a chat, a runtime must too."""
    try:
        render = renderer(files, model)
    except Unsupported:
        return []
    return [chat for chat in sweeps.plain_chats().members() if isinstance(render(chat), str)]
