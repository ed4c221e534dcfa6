"""Prefill: the chat ends with a partial assistant message, which the model should continue."""

from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server, Tokenizer
from llm_conformance.adapters.values import Body, Messages
from llm_conformance.fixtures.facts import declared_special_token_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.tokens import Vocabulary
from llm_conformance.harness.api import (
    Check,
    ClaimOptions,
    Failure,
    Generated,
    Loaded,
    NotJudged,
    Runtime,
    Sweep,
    classify_text_change,
    default_failure_summary,
    memoize_with_disk_cache_key,
    rule,
)
from llm_conformance.suites.shared.prompts import MESSAGE_REASONING_FIELD_NAMES, describe_prompt_difference
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server.echo import SIMPLE_CHAT, PromptEcho, with_added_bos
from llm_conformance.suites.shared.server.endpoints import Endpoint, working_endpoints
from llm_conformance.suites.shared.server.responses import echoed_prompt, echoed_prompt_after_prefill
from llm_conformance.suites.shared.server.scripted_model import most_similar
from llm_conformance.suites.shared.template import (
    TWO_TURN_CHAT,
    chat_operations,
    chat_template_renderer,
    default_template_variable_sets,
    with_and_without_bos,
)
from llm_conformance.suites.shared.text import texts

PREFILL_END_SENTINEL = "EndOfPrefill"
ASSISTANT_PREFILL_TEXTS = ["Answer", "So: ", "```\n", "Question", " é語", "a\n\n ", '{"a": "']
SKIP_CHAT_WITHOUT_PREFILL = NotJudged(
    "no-prefill", "the chat does not end with a non-empty assistant message, so there is nothing to continue"
)
SKIP_CHAT_THAT_TEMPLATE_REJECTS = NotJudged(
    "chat-not-rendered", "the chat template rejects the chat or drops a message"
)
PREFILL_WHITESPACE_TRIMMED_MESSAGE = (
    "Trailing whitespace in a prefilled assistant message is lost, because the chat template trims each "
    "message. The model continues from different text than it was given."
)


def _chats_with_assistant_prefill(contents: list[str]) -> list[Messages]:
    chats = [[TWO_TURN_CHAT[0], {"role": "assistant", "content": content}] for content in contents]
    return [*chats, [*TWO_TURN_CHAT, *TWO_TURN_CHAT]]


@memoize_with_disk_cache_key
def _fixed_and_generated_prefill_chats(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    """The last user message of each generated chat is turned into the assistant's prefill."""
    generated = texts.random_chats(vocabulary).strategy.map(
        lambda chat: [*chat[:-1], TWO_TURN_CHAT[0], chat[-1] | {"role": "assistant"}]
    )
    fixed = Sweep(lambda: _chats_with_assistant_prefill(ASSISTANT_PREFILL_TEXTS))
    return fixed, Generated(generated, 40, shrinker=texts.shrink_chat)


class ValidPrefillPrompts:
    """The prompts that are correct for a chat with a prefill.

    Either the rendered chat is truncated after the last message's text, or that text is appended to the
    generation prompt.
    """

    def __init__(self, files: Loaded, model: Model, sets_thinking: bool) -> None:
        settings = default_template_variable_sets(model) if sets_thinking else [{}]
        self._renderers = [
            [chat_template_renderer(files, model, prompt, **variables) for prompt in (False, True)]
            for variables in settings
        ]

    def __call__(self, messages: Messages) -> Any:
        *earlier, last = messages
        if not (earlier and last["role"] == "assistant" and last["content"].strip()):
            return SKIP_CHAT_WITHOUT_PREFILL
        prompts, marked = [], last | {"content": last["content"] + PREFILL_END_SENTINEL}
        for render_finished, render_prompt in self._renderers:
            whole, before = render_finished([*earlier, marked]), render_prompt(earlier)
            kept = all(message["content"].strip() in str(whole) for message in messages)
            if (
                isinstance(whole, Raised)
                or isinstance(before, Raised)
                or PREFILL_END_SENTINEL not in whole
                or not kept
            ):
                return SKIP_CHAT_THAT_TEMPLATE_REJECTS
            prompts += [whole.rpartition(PREFILL_END_SENTINEL)[0], before + last["content"]]
            # A runtime may emit an empty reasoning block first.
            if PREFILL_END_SENTINEL in (
                with_reasoning := str(
                    render_finished([*earlier, marked | dict.fromkeys(MESSAGE_REASONING_FIELD_NAMES, "")])
                )
            ):
                prompts.append(with_reasoning.rpartition(PREFILL_END_SENTINEL)[0])
        return list(dict.fromkeys(prompts))

    @cached_property
    def template_trims_messages(self) -> bool:
        render_finished, _ = self._renderers[0]
        return render_finished(
            [TWO_TURN_CHAT[0], TWO_TURN_CHAT[1] | {"content": "Answer "}]
        ) == render_finished(TWO_TURN_CHAT)

    def claim_options(self, to_text: Any = str) -> ClaimOptions:
        """`to_text` converts a prompt, which may be a list of ids, to text."""

        def is_trimmed(failure: Failure) -> bool:
            return (
                not failure.raised
                and self.template_trims_messages
                and to_text(failure.actual) in [to_text(prompt).rstrip() for prompt in failure.expected]
            )

        def explain(failure: Failure) -> str:
            if failure.raised:
                return default_failure_summary(failure)
            if is_trimmed(failure):
                return PREFILL_WHITESPACE_TRIMMED_MESSAGE
            return describe_prompt_difference(list(map(to_text, failure.expected)), to_text(failure.actual))

        return {
            "relation": one_of,
            "show": lambda failure: (most_similar(failure.expected, failure.actual), failure.actual),
            "valid_outputs": lambda failure: failure.expected,
            "kind": lambda failure: classify_text_change(*map(to_text, failure.reported_values)),
            "warn": is_trimmed,
            "explain": explain,
        }


@rule("chat.prefill", {"continued prompt": "messages"})
def test_final_assistant_message_is_continued(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A final assistant message is continued exactly: the prompt ends with its text, including whitespace."""
    bos_texts = list(map(vocabulary.token_text, declared_special_token_ids(model, "bos")))
    for operation in chat_operations(tokenizer, Tokenizer.prefill, files, model):
        valid_prompts = ValidPrefillPrompts(files, model, operation.traits["sets_thinking"])

        def expected(
            messages: Messages,
            valid_prompts: Any = valid_prompts,
            omits_bos: bool = operation.traits["omits_bos"],
        ) -> Any:
            prompts = valid_prompts(messages)
            return (
                with_and_without_bos(bos_texts, prompts)
                if omits_bos and not isinstance(prompts, NotJudged)
                else prompts
            )

        check.that(
            "continued prompt",
            operation,
            expected,
            *_fixed_and_generated_prefill_chats(vocabulary),
            **valid_prompts.claim_options(),
        )


class _PrefillPromptEcho(PromptEcho):
    def __init__(self, route: Endpoint, files: Loaded, valid_prompts: ValidPrefillPrompts) -> None:
        super().__init__(route, files, extra_tokens=12)  # enough extra tokens to reveal a closed turn
        self._prefill_prompts = valid_prompts

    def request(self, input: Any) -> Body:
        return super().request(input) | {"continue_final_message": True, "add_generation_prompt": False}

    def _valid_prompts(self, input: Any) -> list[list[int]]:
        prompts = self._prefill_prompts(input)
        return (
            [] if isinstance(prompts, NotJudged) else with_added_bos(self._model, self._encode_all(prompts))
        )


@rule("chat.prefill", {"continued ids": "messages"}, opens=Server)
def test_server_continues_final_assistant_message(
    runtime: Runtime, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """The same holds for a server that supports prefill."""
    if not runtime.provides(Server) or runtime.provides(Tokenizer):  # the test above covers a tokenizer
        return

    def decode(ids: Any) -> str:
        return ids if isinstance(ids, str) else vocabulary.to_bytes(ids).decode(errors="replace")

    valid_prompts = ValidPrefillPrompts(files, model, sets_thinking=True)
    for route in working_endpoints(runtime.open(model, Server), files, check, ["chat"])[:1]:
        chat_echo, prefill_echo = (
            PromptEcho(route, files),
            _PrefillPromptEcho(route, files, valid_prompts),
        )
        if not chat_echo.can_be_decoded(check):
            continue
        echo = prefill_echo.pipeline(echoed_prompt_after_prefill)
        if isinstance(output := echo(TWO_TURN_CHAT), Raised):
            continues = not output.message.startswith("HTTP 4")
        else:  # special tokens after the message mean that the turn was closed; a dropped one is a finding
            _, found, after = decode(output).rpartition(TWO_TURN_CHAT[1]["content"])
            continues = not (found and vocabulary.added_tokens_in(after))
        expected_prompts = chat_echo.expected_prompts(SIMPLE_CHAT)
        if not continues:
            check.lacks("prefill")
        elif isinstance(expected_prompts, NotJudged) or (
            chat_echo.pipeline(echoed_prompt)(SIMPLE_CHAT) in with_added_bos(model, expected_prompts)
        ):
            chats = Sweep(
                lambda: _chats_with_assistant_prefill(
                    ASSISTANT_PREFILL_TEXTS[: check.effort.pick(2, 3, len(ASSISTANT_PREFILL_TEXTS))]
                )
            )
            check.that(
                "continued ids",
                echo,
                prefill_echo.expected_prompts,
                chats,
                **valid_prompts.claim_options(decode),
            )
        else:
            check.blocked_by(
                "serve.prompt", "the server's prompt already differs from the template's without a prefill"
            )
