"""A runtime must tokenize the same way as the model's own tokenizer file."""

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
from llm_conformance.suites.shared.template import chat_operations, chat_template_renderer
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import expected_decoded_text, expected_encoding
from llm_conformance.suites.tokenizer.decoded_text import claim_options_for_decoded_text


@rule("agreement.encode", {"ordinary text": "text", "special tokens": "text", "batches": "texts"})
def test_encode_matches_reference_tokenizer(
    tokenizer: Loaded, oracle: Oracle, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime gives the same ids as the model's own tokenizer file. This is checked on generated text, on
    every vocabulary entry and across Unicode. A batch gives the same ids as its texts do one at a time.
    """
    oracle = oracle.independent_of(tokenizer.runtime.path)
    main, *others = tokenizer.operations(Tokenizer.encode, adds=False)
    swept = [
        sweeps.pre_tokenizer_edge_case_texts(vocabulary, check.effort),
        *sweeps.text_of_every_token(vocabulary, check.effort, main.traits["remote"], check.options.seed),
    ]
    check.that(
        "ordinary text",
        main,
        expected_encoding(oracle),
        *swept,
        sweeps.texts_for_every_code_point(check.effort, check.options.seed),
        texts.texts(vocabulary),
    )
    check.that("ordinary text", others, expected_encoding(oracle), texts.texts(vocabulary, 300))

    for operation in tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False):
        with_added_tokens = [
            sweeps.added_tokens_in_every_context(vocabulary),
            texts.texts_with_added_tokens(vocabulary),
        ]
        check.that(
            "special tokens",
            operation,
            expected_encoding(oracle, operation.traits["parses"]),
            *with_added_tokens,
        )

    for batch in tokenizer.operations(Tokenizer.encode_batch):
        single = next(iter(tokenizer.operations(Tokenizer.encode, adds=False, parses=True)), main)
        one_at_a_time = Pipeline(tokenizer).then(steps.one_by_one, call=single.function)
        check.that("batches", batch, one_at_a_time, texts.batches_of_texts(vocabulary))


@rule("agreement.decode", {"ordinary ids": "ids", "special ids": "ids", "batches": "id lists"})
def test_decode_matches_reference_tokenizer(
    tokenizer: Loaded, oracle: Oracle, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime decodes ids to the same text as the model's own tokenizer file. This is checked on ids that
    form valid UTF-8. A batch gives the same text as its rows do one at a time.
    """
    oracle = oracle.independent_of(tokenizer.runtime.path)
    allowed = claim_options_for_decoded_text(model, may_drop_space=vocabulary.decoding_may_drop_leading_space)
    ordinary = [sweeps.streaming_edge_case_id_lists(vocabulary), texts.random_valid_utf8_id_lists(vocabulary)]
    check.that(
        "ordinary ids",
        tokenizer.operations(Tokenizer.decode),
        expected_decoded_text(oracle),
        *ordinary,
        **allowed,
    )

    decode = tokenizer.operation(Tokenizer.decode, skips=False)
    with_added_tokens = [
        sweeps.added_token_ids_in_every_context(vocabulary),
        texts.id_lists_with_added_tokens(vocabulary),
    ]
    check.that("special ids", decode, expected_decoded_text(oracle), *with_added_tokens, **allowed)

    for batch in tokenizer.operations(Tokenizer.decode_batch):
        single = tokenizer.operation(Tokenizer.decode, skips=batch.traits["skips"])
        one_at_a_time = Pipeline(tokenizer).then(steps.one_by_one, call=single.function)
        check.that("batches", batch, one_at_a_time, texts.batches_of_id_lists(vocabulary))


@rule(
    "agreement.save_load",
    {
        "encode after reloading": "text",
        "decode after reloading": "ids",
        "chat after reloading": "messages",
        "pad_id after reloading": "name",
    },
)
def test_tokenizer_survives_save_and_load(
    reloaded: Loaded, tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A tokenizer behaves the same after it has been used, saved and loaded again."""
    inputs: dict[Role[Any, Any], list[Source]] = {
        Tokenizer.encode: [
            sweeps.added_tokens_in_every_context(vocabulary),
            texts.texts_with_added_tokens(vocabulary),
        ],
        Tokenizer.decode: [texts.id_lists_with_added_tokens(vocabulary)],
        Tokenizer.chat: [Sweep(partial(_chats_the_template_accepts, files, model))],
        Tokenizer.pad_id: [Given(["pad"])],
    }
    for role, sources in inputs.items():
        if role is Tokenizer.chat:
            operations = chat_operations(tokenizer, role, files, model)
        else:
            operations = tokenizer.operations(role)
        for operation in operations:
            if not operation.traits.get("refuses_special"):
                check.that(
                    f"{role.name} after reloading", Pipeline(reloaded, operation.steps), operation, *sources
                )


def _chats_the_template_accepts(files: Loaded, model: Model) -> list[Messages]:
    """Leaves out chats on which the template raises, since a runtime must then raise too."""
    try:
        render = chat_template_renderer(files, model)
    except Unsupported:
        return []
    return [chat for chat in sweeps.simple_chats().members() if isinstance(render(chat), str)]
