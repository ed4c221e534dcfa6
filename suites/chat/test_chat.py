"""The prompts that a runtime makes of a conversation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.adapters.values import Messages
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import (
    Check,
    Failure,
    Loaded,
    NotJudged,
    Pipeline,
    Sweep,
    plain_summary,
    rule,
)
from llm_conformance.suites.shared.relations import starts_with
from llm_conformance.suites.shared.template import (
    EXCHANGE,
    NOT_RENDERED,
    chat_operations,
    renderer,
    unasked_variables,
)
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import NO_ORACLE, ids_of, optional_oracle

BOS_ADDED = (
    "The chat template has no BOS, and this path adds one, so the prompt depends on the runtime. "
    "If the model was tuned with a BOS, begin the template with {{ bos_token }}."
)


def _renderer_for(operation: Pipeline, files: Loaded, model: Model) -> Callable[[Messages], Any]:
    """A runtime that sets the template's variables unasked is held to the setting that it chose."""
    plain = renderer(files, model)
    if not (operation.traits["sets_thinking"] and (unasked := unasked_variables(model)[1:])):
        return plain
    first = operation(EXCHANGE[:1])
    spelled = vocabulary_of(model).text(first) if isinstance(first, list) else first
    each = [*(renderer(files, model, **variables) for variables in unasked), plain]
    bos = model.token("bos") or ""

    def bare(prompt: Any) -> list[str]:
        return str(prompt).removeprefix(bos).split()

    fitting = (one for one in each if bare(one(EXCHANGE[:1])) == bare(spelled))
    return next(fitting, each[0])


@rule("chat.agrees", {"prompt text": "messages", "prompt ids": "messages"})
def test_agrees(tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """The same messages give the same prompt, wherever the model's template is applied. That holds as text
    and as ids.
    """
    render, oracle = renderer(files, model), optional_oracle(model)
    sources = [sweeps.plain_chats(), texts.chats(vocabulary)]

    # A runtime may rescue a system message that the template would drop, by moving it into a user's turn.
    knows_system = "Rules" in str(render([{"role": "system", "content": "Rules"}, *EXCHANGE[:1]]))

    def text(messages: Messages, render: Any, less: str = "") -> Any:
        prompt = render(messages)
        if not isinstance(prompt, str) or (messages[0]["role"] == "system" and not knows_system):
            return NOT_RENDERED
        return prompt.removeprefix(less)

    def ids(messages: Messages, render: Any) -> Any:
        if isinstance(prompt := text(messages, render), NotJudged):
            return prompt
        return ids_of(oracle, True)(prompt) if oracle else NO_ORACLE

    for operation in chat_operations(tokenizer, Tokenizer.render, files, model):
        # A runtime that adds BOS when it tokenizes may leave the template's own out of the text.
        bos = model.token("bos") or ""
        omitted = operation.traits["omits_bos"] and not str(operation(EXCHANGE[:1])).startswith(bos)
        expected = partial(text, render=_renderer_for(operation, files, model), less=bos if omitted else "")
        check.that("prompt text", operation, expected, *sources)

    def adds_bos(failure: Failure) -> bool:
        bos = [vocabulary.ids.get(model.token("bos") or "")]
        return failure.expected[:1] != bos and failure.actual == bos + failure.expected

    for operation in chat_operations(tokenizer, Tokenizer.chat, files, model, own_format=False):
        check.that(
            "prompt ids",
            operation,
            partial(ids, render=_renderer_for(operation, files, model)),
            *sources,
            warn=adds_bos,
            explain=lambda failure: BOS_ADDED if adds_bos(failure) else plain_summary(failure),
        )


@rule("chat.prefix", {"next turn": "messages"})
def test_prefix(tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A turn's prompt is a token prefix of the next turn's, so that a cache can be reused."""
    tokenizer.operation(Tokenizer.chat)
    oracle = optional_oracle(model)

    def template_keeps_prefix(messages: Messages, render: Any) -> bool:
        """Where it does not, that is the template's doing, and the files runtime says so."""
        earlier, later = render(messages[:-2]), render(messages)
        if not (isinstance(earlier, str) and isinstance(later, str) and later.startswith(earlier)):
            return False
        ids = [oracle and oracle.encode(prompt) for prompt in (later, earlier)]
        # An answer that begins with a word cannot merge with the header, however text is split.
        return messages[-2]["content"][:1].isalpha() and (
            not (ids[0] and ids[1]) or starts_with(ids[0], ids[1])
        )

    for operation in chat_operations(tokenizer, Tokenizer.chat, files, model):
        render = _renderer_for(operation, files, model)

        def earlier_prompt(messages: Messages, operation: Any = operation, render: Any = render) -> Any:
            if len(messages) < 3 or not template_keeps_prefix(messages, render):
                return NotJudged("template-breaks-prefix", "the template itself does not keep the prefix")
            ids = operation(messages[:-2])
            return ids if isinstance(ids, list) else []  # the whole chat must then at least not fail too

        plain = [chat for chat in sweeps.plain_chats().members() if len(chat) >= 3]
        system = all(template_keeps_prefix(chat, render) for chat in plain if chat[0]["role"] == "system")
        plain = [chat for chat in plain if system or chat[0]["role"] != "system"]
        sources = [Sweep(plain.copy), texts.follow_ups(vocabulary, system)]
        check.that("next turn", operation, earlier_prompt, *sources, relation=starts_with)
