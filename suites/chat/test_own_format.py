"""Runtimes that format chats with their own code instead of the model's chat template."""

import re
from functools import partial
from itertools import islice, product
from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Failure, Loaded, Pipeline, Sweep, rule
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.relations import contains_each, ids_as_ranges
from llm_conformance.suites.shared.template import SKIP_CHAT_THAT_DOES_NOT_RENDER, chat_template_renderer
from llm_conformance.suites.shared.text import sweeps
from llm_conformance.suites.shared.text.expected import reference_tokenizer_or_none
from llm_conformance.suites.shared.text.summaries import explain_wrong_output, format_token_list


def _chats_with_unique_word_per_message(vocabulary: Vocabulary) -> tuple[list[Messages], dict[str, int]]:
    """Chats in which each message ends with a rare one-token word, and the ids of those words.

    The words are too rare to occur in a chat format's own text.
    """
    words = (
        (text, id) for id, text in reversed(vocabulary.utf8_tokens.items()) if re.fullmatch(" [a-z]{8}", text)
    )
    marker_words = dict(reversed(list(islice(words, 6))))
    chats = [
        [{"role": role, "content": f"Say{word}"} for role, word in zip(roles, marker_words, strict=False)]
        for roles in sweeps.chat_role_sequences()
    ]
    return chats, marker_words


@rule("chat.agrees", {"messages kept": "messages"})
def test_built_in_chat_format_keeps_messages(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """A runtime that formats chats with its own code keeps every message, in order."""
    chats, marker_words = _chats_with_unique_word_per_message(vocabulary)
    check.that(
        "messages kept",
        [
            operation.then(steps.keep_only_ids, among=list(marker_words.values()))
            for operation in tokenizer.operations(Tokenizer.chat, own_format=True)
        ],
        lambda messages: [marker_words[message["content"].removeprefix("Say")] for message in messages],
        Sweep(lambda: chats),
        explain=explain_wrong_output(
            lambda failure: (
                "The runtime's chat format drops, repeats or reorders messages. The messages end with "
                f"{format_token_list(vocabulary, failure.expected)}, but of those words the prompt has "
                f"{format_token_list(vocabulary, failure.actual)}."
            )
        ),
    )


@rule("chat.agrees", {"message markers": "messages"})
def test_built_in_chat_format_marks_messages(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """An image, a tool call or the like adds its special tokens, and changes neither text nor loss mask."""
    layout = {"added": ids_as_ranges(sorted(vocabulary.added)), "size": vocabulary.size}

    def expected(operation: Pipeline, messages: Messages) -> Any:
        unmarked = tokenizer.operation(Tokenizer.mask, own_format=True)
        if not isinstance(plain := unmarked.then(steps.text_and_marker_count, **layout)(messages), dict):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        added = sum(dict(operation.traits["markers"]).get(message["role"], 0) for message in messages)
        return plain | {"markers": plain["markers"] + added}

    chats = [[{"role": role, "content": "Text"} for role in roles] for roles in sweeps.chat_role_sequences()]
    for operation in tokenizer.operations(Tokenizer.marked):
        check.that(
            "message markers",
            operation.then(steps.text_and_marker_count, **layout),
            partial(expected, operation),
            Sweep(chats.copy),
        )


@rule("chat.agrees", {"message text": "messages"})
def test_built_in_chat_format_keeps_text(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """The text of each message is in the prompt unchanged."""
    chats = [
        [{"role": role, "content": f"{'ABCDEF'[index]}x é\n\n y."} for index, role in enumerate(roles)]
        for roles in sweeps.chat_role_sequences()
    ]
    decodes = tokenizer.operations(Tokenizer.decode, ends_at_eos=False)
    for operation, decode in product(tokenizer.operations(Tokenizer.chat, own_format=True), decodes[:1]):
        check.that(
            "message text",
            operation.then(steps.without_ids_in_ranges, ranges=ids_as_ranges(sorted(vocabulary.added))).then(
                decode
            ),
            lambda messages: [message["content"] for message in messages],
            Sweep(chats.copy),
            relation=contains_each,
        )


@rule("chat.agrees", {"turn markers": "messages"})
def test_built_in_chat_format_uses_template_special_tokens(
    tokenizer: Loaded, files: Loaded, model: Model, check: Check
) -> None:
    """If that code implements the template's format, it puts the same special tokens between messages."""
    operations = tokenizer.operations(Tokenizer.chat, own_format=True)
    if not (operations and model.chat_template and (oracle := reference_tokenizer_or_none(model))):
        return
    chats, marker_words = _chats_with_unique_word_per_message(oracle.vocabulary)
    render, special = (
        chat_template_renderer(files, model),
        [id for id, token in oracle.vocabulary.added.items() if token.special],
    )
    among = {"among": special, "words": list(marker_words.values())}

    def expected(messages: Messages) -> Any:
        ids = oracle.encode(prompt) if isinstance(prompt := render(messages), str) else None
        has_every_message = ids and len(steps.keep_only_ids(ids, among["words"])) == len(messages)
        return (
            steps.keep_ids_between_marker_words(ids, **among)
            if ids and has_every_message
            else SKIP_CHAT_THAT_DOES_NOT_RENDER
        )

    def explain(failure: Failure) -> str:
        expected_markers, actual_markers = (
            format_token_list(oracle.vocabulary, steps.keep_only_ids(ids, special))
            for ids in (failure.expected, failure.actual)
        )
        return (
            "The runtime's chat format puts different special tokens between messages than the model's chat "
            f"template. Expected {expected_markers}, got {actual_markers}."
        )

    chats = [chat for chat in chats if len(chat) > 1 and isinstance(expected(chat), list)]
    if not chats:
        return
    for pipeline in (
        operation.then(steps.keep_ids_between_marker_words, **among) for operation in operations
    ):
        runtime_ids = pipeline(chats[-1])
        # The runtime's code is for the base model, and a fine-tune may use a different format.
        if isinstance(runtime_ids, list) and len({*runtime_ids} & {*expected(chats[-1])} & {*special}) <= 1:
            check.skip("the runtime's built-in chat format is not the one in the model's chat template")
        else:
            check.that(
                "turn markers", pipeline, expected, Sweep(chats.copy), explain=explain_wrong_output(explain)
            )
