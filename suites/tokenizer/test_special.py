"""Special tokens: their ids, how they are parsed in text, BOS and EOS, and stop tokens."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.fixtures.facts import declared_special_token_ids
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
    rule,
)
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.relations import at_least, one_of
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    TWO_TURN_CHAT,
    chat_operations,
    chat_template_renderer,
    turn_end_token_id,
)
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import (
    SKIP_AMBIGUOUS_ADDED_TOKEN,
    declared_bos_eos,
    expected_decoded_text,
    has_one_correct_encoding,
    reference_tokenizer_or_none,
)
from llm_conformance.suites.shared.text.summaries import explain_wrong_output, format_token_list
from llm_conformance.suites.tokenizer.decoded_text import claim_options_for_decoded_text

SKIP_TOKEN_OF_ANOTHER_MODEL = NotJudged(
    "token-of-another-model", "the saved test input is skipped, because it refers to a token of another model"
)


def _describe_wrong_special_token_id(failure: Failure) -> str:
    start = f"The special token {failure.input} has id {failure.expected} in the model's files"
    if failure.actual is None:
        return f"{start}, but this runtime has no id for it."
    return f"{start}, but id {failure.actual} in this runtime."


@rule("special.ids", {"named tokens": "text"})
def test_special_token_ids_match_files(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """Each named special token has the id that the model's tokenizer file gives it."""
    check.that(
        "named tokens",
        tokenizer.operation(Tokenizer.special_id),
        lambda name: vocabulary.control_tokens.get(name, SKIP_TOKEN_OF_ANOTHER_MODEL),
        Given(list(vocabulary.control_tokens)),
        explain=explain_wrong_output(_describe_wrong_special_token_id),
    )


@rule("special.ids", {"vocabulary size": "name"})
def test_vocabulary_size_covers_ordinary_tokens(
    tokenizer: Loaded, vocabulary: Vocabulary, check: Check
) -> None:
    """The vocabulary size that a runtime reports covers every ordinary token."""
    check.that(
        "vocabulary size",
        tokenizer.operations(Tokenizer.size),
        lambda _: len(vocabulary.pieces) - len(vocabulary.whitespace_token_ids),
        Given(["size"]),
        relation=at_least,
    )


@rule("special.stable", {"parsing on": "text", "parsing off": "text"})
def test_special_tokens_parse_in_any_context(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A special token's text encodes to its single id in any context, and to ordinary tokens when special
    token parsing is off.
    """
    controls, oracle = list(vocabulary.control_tokens.values()), reference_tokenizer_or_none(model)

    def expected_special_ids(text: str) -> Any:
        if not has_one_correct_encoding(vocabulary, text, True):
            return SKIP_AMBIGUOUS_ADDED_TOKEN
        # The oracle applies flags such as single_word, which restrict where a token matches.
        ids = oracle and oracle.encode(text)
        return steps.keep_only_ids(
            ids or [vocabulary.ids[token.text] for token in vocabulary.added_tokens_in(text)], controls
        )

    def explain_with_parsing(state: str) -> Callable[[Failure], str]:
        return explain_wrong_output(
            lambda failure: (
                f"With special token parsing {state}, {failure.input!r} is encoded with the wrong special "
                f"tokens. Expected {format_token_list(vocabulary, failure.expected)}, "
                f"got {format_token_list(vocabulary, failure.actual)}."
            )
        )

    sources = [sweeps.added_tokens_in_every_context(vocabulary), texts.texts_with_added_tokens(vocabulary)]
    if not controls:
        return
    for operation in tokenizer.operations(Tokenizer.encode, adds=False, refuses_special=False):
        pipeline = operation.then(steps.keep_only_ids, among=controls)
        if operation.traits["parses"]:
            check.that(
                "parsing on", pipeline, expected_special_ids, *sources, explain=explain_with_parsing("on")
            )
        else:
            check.that(
                "parsing off",
                pipeline,
                lambda text: _special_ids_without_parsing(oracle, text, controls),
                *sources,
                explain=explain_with_parsing("off"),
            )


def _special_ids_without_parsing(oracle: Oracle | None, text: str, controls: list[int]) -> list[int]:
    """Usually none, but in a few vocabularies the merges turn a special token's text into that token."""
    return steps.keep_only_ids((oracle and oracle.encode(text, parse=False)) or [], controls)


@rule("special.stable", {"skipping": "ids"})
def test_skip_special_tokens_removes_only_those(
    tokenizer: Loaded, oracle: Oracle, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Decoding with special tokens skipped removes those tokens and nothing else."""
    operations = tokenizer.operations(Tokenizer.decode, skips=True)
    operations = [operation for operation in operations if not operation.traits["ends_at_eos"]] or operations
    encoded = [ids for text in texts.special_token_lookalikes(vocabulary) if (ids := oracle.encode(text))]
    lookalikes = Sweep(lambda: encoded, shrinker=cut)
    sources = [
        sweeps.added_token_ids_in_every_context(vocabulary),
        texts.id_lists_with_added_tokens(vocabulary),
        lookalikes,
    ]
    allowed = claim_options_for_decoded_text(model, may_drop_space=vocabulary.decoding_may_drop_leading_space)
    check.that("skipping", operations, expected_decoded_text(oracle, skip=True), *sources, **allowed)


@rule("special.bos", {"raw text": "text"})
def test_bos_and_eos_are_added_once(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """Each text gets BOS and EOS exactly once, as the model's files declare or the caller requests."""
    sources = [
        Sweep(lambda: ["", "a", " ", "\n"]),
        texts.texts(vocabulary, 200),
        texts.texts_with_added_tokens(vocabulary),
    ]
    for operation in tokenizer.operations(Tokenizer.encode):
        if operation.traits["adds"]:
            without_bos_eos = tokenizer.operation(
                Tokenizer.encode, adds=False, parses=operation.traits["parses"]
            )
            before, after = (
                declared_bos_eos(model)
                if operation.traits["adds"] == "declared"
                else _requested_bos_eos(operation, model)
            )
            check.that(
                "raw text",
                operation,
                without_bos_eos.then(steps.add_bos_eos, before=before, after=after),
                *sources,
            )


def _requested_bos_eos(operation: Pipeline, model: Model) -> tuple[list[int], list[int]]:
    """The ids that a call adds when asked for BOS or EOS. If the files name several, any one is valid."""
    encoded = operation("a")

    def requested(role: str) -> list[int]:
        if operation.traits["adds"] not in (role, "both"):
            return []
        if not (declared := declared_special_token_ids(model, role)):
            raise Unsupported(f"the model has no {role.upper()} token to add")
        used = [id for id in declared if isinstance(encoded, list) and id in encoded]
        return (used or declared)[:1]

    return requested("bos"), requested("eos")


@rule("special.bos", {"chat": "messages"})
def test_chat_prompt_has_one_bos(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """When the runtime applies the chat template, the prompt begins with the template's single BOS, and never
    with two.
    """
    operations, render = (
        chat_operations(tokenizer, Tokenizer.chat, files, model),
        chat_template_renderer(files, model),
    )
    name = model.token("bos") or ""
    first_prompt = str(render(TWO_TURN_CHAT[:1]))
    if name not in vocabulary.ids or first_prompt.startswith(name * 2):
        return
    counts = [1] if first_prompt.startswith(name) else [0, 1]
    check.that(
        "chat",
        [operation.then(steps.count_leading_token, id=vocabulary.ids[name]) for operation in operations],
        lambda messages: counts if isinstance(render(messages), str) else SKIP_CHAT_THAT_DOES_NOT_RENDER,
        sweeps.simple_chats(),
        relation=one_of,
        explain=explain_wrong_output(
            lambda failure: f"The chat prompt begins with {failure.actual} {name} tokens instead of one."
        ),
    )


@rule("special.stop", {"end of turn": "id"})
def test_runtime_stops_at_end_of_turn(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """The runtime stops generating on the token that ends an assistant turn."""
    stops_on, end = tokenizer.operation(Tokenizer.stops_on), turn_end_token_id(files, model, vocabulary)
    if end not in _eos_token_ids_in_config(model) and stops_on(end) is False:
        raise Unsupported(
            "the model's own config does not stop at the end of a turn; run with --runtime files for details"
        )
    check.that(
        "end of turn",
        stops_on,
        lambda id: id == end or SKIP_TOKEN_OF_ANOTHER_MODEL,
        Given([end]),
        explain=explain_wrong_output(
            lambda _: (
                f"The runtime does not stop on {vocabulary.token_text(end)} ({end}), which ends "
                "assistant turns. The model will keep generating after its answer."
            )
        ),
    )


@rule("special.stop", {"declared stops": "id"})
def test_runtime_stops_on_every_eos_token_id(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime that takes its stop tokens from the model's config stops on all of them."""
    declared = _eos_token_ids_in_config(model)
    check.that(
        "declared stops",
        tokenizer.operations(Tokenizer.stops_on, reads_config=True),
        lambda id: id in declared or SKIP_TOKEN_OF_ANOTHER_MODEL,
        Given(declared),
        explain=explain_wrong_output(
            lambda failure: (
                f"The runtime does not stop on {vocabulary.token_text(failure.input)} ({failure.input}), "
                "although the model's config lists it in eos_token_id."
            )
        ),
    )


@rule("special.stop", {"ordinary text": "id"})
def test_runtime_does_not_stop_on_ordinary_word(
    tokenizer: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime does not stop on an ordinary word."""
    words = (
        id
        for id, text in vocabulary.utf8_tokens.items()
        if text.isascii() and text.isalpha() and len(text) > 2
    )
    for word in islice((id for id in words if id not in declared_special_token_ids(model, "eos")), 1):
        for operation in tokenizer.operations(Tokenizer.stops_on):
            check.control(
                "ordinary text",
                operation,
                lambda _: False,
                word,
                explain=explain_wrong_output(
                    lambda failure: (
                        f"The runtime stops on the ordinary word {vocabulary.token_text(failure.input)!r} "
                        f"({failure.input})."
                    )
                ),
            )


def _eos_token_ids_in_config(model: Model) -> list[int]:
    ids = (model.generation_config or model.text_config).get("eos_token_id")
    return [id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
