"""The prompts of runtimes that format chats by their own code, and not by the model's template."""

import re
from itertools import islice
from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import Check, Loaded, Sweep, rule
from llm_conformance.suites.shared import steps
from llm_conformance.suites.shared.template import NOT_RENDERED, renderer
from llm_conformance.suites.shared.text import sweeps
from llm_conformance.suites.shared.text.expected import optional_oracle


def _chats(vocabulary: Vocabulary) -> tuple[list[Messages], dict[str, int]]:
    """Each message ends in a word of one token, too rare to be in a format's own text. Returns those too."""
    words = ((text, id) for id, text in reversed(vocabulary.words.items()) if re.fullmatch(" [a-z]{8}", text))
    rare = dict(reversed(list(islice(words, 6))))
    chats = [
        [{"role": role, "content": f"Say{word}"} for role, word in zip(roles, rare, strict=False)]
        for roles in sweeps.chat_roles()
    ]
    return chats, rare


@rule("chat.agrees", {"messages kept": "messages"})
def test_own_format(tokenizer: Loaded, vocabulary: Vocabulary, check: Check) -> None:
    """A runtime that formats chats by its own code keeps every message, in order."""
    chats, rare = _chats(vocabulary)
    check.that(
        "messages kept",
        [
            operation.then(steps.keep, among=list(rare.values()))
            for operation in tokenizer.operations(Tokenizer.chat, own_format=True)
        ],
        lambda messages: [rare[message["content"].removeprefix("Say")] for message in messages],
        Sweep(lambda: chats),
    )


@rule("chat.agrees", {"turn markers": "messages"})
def test_markers(tokenizer: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """Where its format is the template's, it puts the same special tokens between the messages."""
    operations = tokenizer.operations(Tokenizer.chat, own_format=True)
    if not (operations and model.chat_template and (oracle := optional_oracle(model))):
        return
    chats, rare = _chats(oracle.vocabulary)
    render, special = renderer(files, model), [id for id, t in oracle.vocabulary.added.items() if t.special]
    among = {"among": special, "words": list(rare.values())}

    def expected(messages: Messages) -> Any:
        ids = oracle.encode(prompt) if isinstance(prompt := render(messages), str) else None
        whole = ids and len(steps.keep(ids, among["words"])) == len(messages)
        return steps.keep_between(ids, **among) if ids and whole else NOT_RENDERED

    chats = [chat for chat in chats if len(chat) > 1 and isinstance(expected(chat), list)]
    for operation in (each.then(steps.keep_between, **among) for each in operations if chats):
        own = operation(chats[-1])
        # A fine-tune may have another format than its base, whose code this is.
        if isinstance(own, list) and len({*own} & {*expected(chats[-1])} & {*special}) <= 1:
            check.skip("the runtime's own chat format has other turn markers than the model's template")
        else:
            check.that("turn markers", operation, expected, Sweep(chats.copy))
