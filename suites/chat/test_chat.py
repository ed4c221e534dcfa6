"""The prompt that a runtime builds from chat messages must match the model's chat template."""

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
    default_failure_summary,
    rule,
)
from llm_conformance.suites.shared.relations import starts_with
from llm_conformance.suites.shared.template import (
    SKIP_CHAT_THAT_DOES_NOT_RENDER,
    TWO_TURN_CHAT,
    chat_operations,
    chat_template_renderer,
    default_template_variable_sets,
)
from llm_conformance.suites.shared.text import sweeps, texts
from llm_conformance.suites.shared.text.expected import (
    SKIP_WITHOUT_REFERENCE_RESULT,
    expected_encoding,
    reference_tokenizer_or_none,
)
from llm_conformance.suites.shared.text.summaries import explain_wrong_output, format_token_list

EXTRA_BOS_MESSAGE = (
    "The runtime adds a BOS token that the chat template does not have, so the prompt differs between "
    "runtimes. If the model was trained with a BOS, begin the template with {{ bos_token }}."
)


def _template_renderer_matching_runtime(
    operation: Pipeline, files: Loaded, model: Model
) -> Callable[[Messages], Any]:
    """If the runtime sets template variables such as enable_thinking itself, render with the same values."""
    default = chat_template_renderer(files, model)
    if not (
        operation.traits["sets_thinking"] and (variable_sets := default_template_variable_sets(model)[1:])
    ):
        return default
    output = operation(TWO_TURN_CHAT[:1])
    runtime_prompt = vocabulary_of(model).text(output) if isinstance(output, list) else output
    candidates = [
        *(chat_template_renderer(files, model, **variables) for variables in variable_sets),
        default,
    ]
    bos = model.token("bos") or ""

    def words_after_bos(prompt: Any) -> list[str]:
        return str(prompt).removeprefix(bos).split()

    for render in candidates:
        if words_after_bos(render(TWO_TURN_CHAT[:1])) == words_after_bos(runtime_prompt):
            return render
    return candidates[0]


@rule("chat.agrees", {"prompt text": "messages", "prompt ids": "messages"})
def test_prompt_matches_chat_template(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A runtime builds the same prompt from chat messages as the model's template does. This is checked on
    both the prompt's text and its ids.
    """
    render, oracle = chat_template_renderer(files, model), reference_tokenizer_or_none(model)
    sources = [sweeps.simple_chats(), texts.random_chats(vocabulary)]

    # If the template drops system messages, a runtime may move them into a user turn, so skip those chats.
    keeps_system_message = "Rules" in str(
        render([{"role": "system", "content": "Rules"}, *TWO_TURN_CHAT[:1]])
    )

    def expected_prompt(messages: Messages, render: Any, omitted_prefix: str = "") -> Any:
        prompt = render(messages)
        if not isinstance(prompt, str) or (messages[0]["role"] == "system" and not keeps_system_message):
            return SKIP_CHAT_THAT_DOES_NOT_RENDER
        return prompt.removeprefix(omitted_prefix)

    def expected_prompt_ids(messages: Messages, render: Any) -> Any:
        if isinstance(prompt := expected_prompt(messages, render), NotJudged):
            return prompt
        return expected_encoding(oracle, True)(prompt) if oracle else SKIP_WITHOUT_REFERENCE_RESULT

    for operation in chat_operations(tokenizer, Tokenizer.render, files, model):
        # A runtime that adds BOS when it tokenizes may omit the template's BOS from the text.
        bos = model.token("bos") or ""
        omitted = operation.traits["omits_bos"] and not str(operation(TWO_TURN_CHAT[:1])).startswith(bos)
        expected = partial(
            expected_prompt,
            render=_template_renderer_matching_runtime(operation, files, model),
            omitted_prefix=bos if omitted else "",
        )
        check.that("prompt text", operation, expected, *sources)

    def adds_bos(failure: Failure) -> bool:
        bos = [vocabulary.ids.get(model.token("bos") or "")]
        return failure.expected[:1] != bos and failure.actual == bos + failure.expected

    for operation in chat_operations(tokenizer, Tokenizer.chat, files, model, own_format=False):
        check.that(
            "prompt ids",
            operation,
            partial(expected_prompt_ids, render=_template_renderer_matching_runtime(operation, files, model)),
            *sources,
            warn=adds_bos,
            explain=lambda failure: (
                EXTRA_BOS_MESSAGE if adds_bos(failure) else default_failure_summary(failure)
            ),
        )


def _describe_prompt_prefix_mismatch(vocabulary: Vocabulary, failure: Failure) -> str:
    earlier, later = failure.expected, failure.actual
    index = next(index for index, id in enumerate(earlier) if later[index : index + 1] != [id])
    return (
        "The prompt of one turn is not a prefix of the next turn's prompt. First difference at token "
        f"{index}: the earlier prompt has {format_token_list(vocabulary, earlier[index : index + 3])}, and "
        f"the later one has {format_token_list(vocabulary, later[index : index + 3])}."
    )


@rule("chat.prefix", {"next turn": "messages"})
def test_prompt_ids_are_prefix_of_next_turn(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A turn's prompt is a token prefix of the next turn's, so that a cache can be reused."""
    tokenizer.operation(Tokenizer.chat)
    oracle = reference_tokenizer_or_none(model)

    def template_keeps_prefix(messages: Messages, render: Any) -> bool:
        """If not, the template is at fault rather than the runtime, and the file checks report it."""
        earlier, later = render(messages[:-2]), render(messages)
        if not (isinstance(earlier, str) and isinstance(later, str) and later.startswith(earlier)):
            return False
        later_ids, earlier_ids = (oracle and oracle.encode(prompt) for prompt in (later, earlier))
        # An answer that begins with a letter cannot merge with the header, whatever the pre-tokenizer.
        return messages[-2]["content"][:1].isalpha() and (
            not (later_ids and earlier_ids) or starts_with(later_ids, earlier_ids)
        )

    for operation in chat_operations(tokenizer, Tokenizer.chat, files, model):
        render = _template_renderer_matching_runtime(operation, files, model)

        def earlier_prompt(messages: Messages, operation: Any = operation, render: Any = render) -> Any:
            if len(messages) < 3 or not template_keeps_prefix(messages, render):
                return NotJudged(
                    "template-breaks-prefix",
                    "the chat template itself does not keep the earlier prompt as a prefix",
                )
            ids = operation(messages[:-2])
            return ids if isinstance(ids, list) else []  # on an error, only check that the full chat works

        simple_chats = [chat for chat in sweeps.simple_chats().members() if len(chat) >= 3]
        with_system = all(
            template_keeps_prefix(chat, render) for chat in simple_chats if chat[0]["role"] == "system"
        )
        simple_chats = [chat for chat in simple_chats if with_system or chat[0]["role"] != "system"]
        sources = [Sweep(simple_chats.copy), texts.multi_turn_chats(vocabulary, with_system)]
        check.that(
            "next turn",
            operation,
            earlier_prompt,
            *sources,
            relation=starts_with,
            explain=explain_wrong_output(partial(_describe_prompt_prefix_mismatch, vocabulary)),
        )
