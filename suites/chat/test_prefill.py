"""A last message of the assistant's that the model is to go on with."""

from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server, Tokenizer
from llm_conformance.adapters.values import Body, Messages
from llm_conformance.fixtures.facts import declared_ids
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
    kind_of_change,
    named,
    plain_summary,
    rule,
)
from llm_conformance.suites.shared.prompts import REASONING_KEYS, parting
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server.answers import nearest
from llm_conformance.suites.shared.server.readings import continued_prompt_of, prompt_of
from llm_conformance.suites.shared.server.routes import Route, routes_of
from llm_conformance.suites.shared.server.spelling import PLAIN_CHAT, Spelling, with_added_bos
from llm_conformance.suites.shared.template import (
    EXCHANGE,
    chat_operations,
    renderer,
    unasked_variables,
    with_or_without,
)
from llm_conformance.suites.shared.text import texts

END = "EndOfPrefill"
CONTENTS = ["Answer", "So: ", "```\n", "Question", " é語", "a\n\n ", '{"a": "']
NO_PREFILL = NotJudged("no-prefill", "the chat does not end with an assistant's text")
NOT_KEPT = NotJudged("chat-not-rendered", "the model's template refuses the chat, or drops a message")
TRIMMED = (
    "The whitespace at the end of a prefill is lost, since the chat template trims each message. The model "
    "goes on from another text than it was given."
)


def _chats(contents: list[str]) -> list[Messages]:
    chats = [[EXCHANGE[0], {"role": "assistant", "content": each}] for each in contents]
    return [*chats, [*EXCHANGE, *EXCHANGE]]


@named
def _sources(vocabulary: Vocabulary) -> tuple[Sweep, Generated]:
    """A drawn chat's last question becomes the answer to another."""
    drawn = texts.chats(vocabulary).strategy.map(
        lambda chat: [*chat[:-1], EXCHANGE[0], chat[-1] | {"role": "assistant"}]
    )
    return Sweep(lambda: _chats(CONTENTS)), Generated(drawn, 40)


class Continued:
    """The sound prompts: the template's text up to the message's end, or its prompt and then the message."""

    def __init__(self, files: Loaded, model: Model, sets_thinking: bool) -> None:
        settings = unasked_variables(model) if sets_thinking else [{}]
        self._renderers = [
            [renderer(files, model, prompt, **each) for prompt in (False, True)] for each in settings
        ]

    def __call__(self, messages: Messages) -> Any:
        *earlier, last = messages
        if not (earlier and last["role"] == "assistant" and last["content"].strip()):
            return NO_PREFILL
        sound, marked = [], last | {"content": last["content"] + END}
        for finished, prompt in self._renderers:
            whole, before = finished([*earlier, marked]), prompt(earlier)
            kept = all(each["content"].strip() in str(whole) for each in messages)
            if isinstance(whole, Raised) or isinstance(before, Raised) or END not in whole or not kept:
                return NOT_KEPT
            sound += [whole.rpartition(END)[0], before + last["content"]]
            # A runtime may close an empty block of reasoning first.
            if END in (thought := str(finished([*earlier, marked | dict.fromkeys(REASONING_KEYS, "")]))):
                sound.append(thought.rpartition(END)[0])
        return list(dict.fromkeys(sound))

    @cached_property
    def trims(self) -> bool:
        finished, _ = self._renderers[0]
        return finished([EXCHANGE[0], EXCHANGE[1] | {"content": "Answer "}]) == finished(EXCHANGE)

    def options(self, spell: Any = str) -> ClaimOptions:
        """`spell` gives the text of a prompt."""

        def is_trimmed(failure: Failure) -> bool:
            return (
                not failure.raised
                and self.trims
                and spell(failure.actual) in [spell(each).rstrip() for each in failure.expected]
            )

        def explain(failure: Failure) -> str:
            if failure.raised or is_trimmed(failure):
                return plain_summary(failure) if failure.raised else TRIMMED
            return parting(list(map(spell, failure.expected)), spell(failure.actual))

        return {
            "relation": one_of,
            "show": lambda f: (nearest(f.expected, f.actual), f.actual),
            "kind": lambda f: kind_of_change(*map(spell, f.shown)),
            "warn": is_trimmed,
            "explain": explain,
        }


@rule("chat.prefill", {"continued prompt": "messages"})
def test_prefill(
    tokenizer: Loaded, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check
) -> None:
    """A last message of the assistant's is continued exactly: the prompt ends with its text, whitespace
    included.
    """
    marks = list(map(vocabulary.show, declared_ids(model, "bos")))
    for operation in chat_operations(tokenizer, Tokenizer.prefill, files, model):
        continued = Continued(files, model, operation.traits["sets_thinking"])

        def expected(
            messages: Messages, continued: Any = continued, omits: bool = operation.traits["omits_bos"]
        ) -> Any:
            sound = continued(messages)
            return with_or_without(marks, sound) if omits and not isinstance(sound, NotJudged) else sound

        check.that("continued prompt", operation, expected, *_sources(vocabulary), **continued.options())


class _SpelledPrefill(Spelling):
    def __init__(self, route: Route, files: Loaded, model: Model, continued: Continued) -> None:
        super().__init__(route, files, model, spare=12)  # enough to show a turn that was ended
        self._continued = continued

    def request(self, input: Any) -> Body:
        return super().request(input) | {"continue_final_message": True, "add_generation_prompt": False}

    def _prompts(self, input: Any) -> list[list[int]]:
        sound = self._continued(input)
        return [] if isinstance(sound, NotJudged) else with_added_bos(self._model, self._encoded(sound))


@rule("chat.prefill", {"continued ids": "messages"}, opens=Server)
def test_served(runtime: Runtime, files: Loaded, model: Model, vocabulary: Vocabulary, check: Check) -> None:
    """A server that continues such a message at all does so too."""
    if not runtime.provides(Server) or runtime.provides(Tokenizer):  # whose own call is judged
        return

    def decoded(ids: Any) -> str:
        return ids if isinstance(ids, str) else vocabulary.spell(ids).decode(errors="replace")

    continued = Continued(files, model, sets_thinking=True)
    routes = [each for each in routes_of(runtime.open(model, Server), files, model, check) if each.chat]
    for route in routes[:1]:
        plain, spelling = Spelling(route, files, model), _SpelledPrefill(route, files, model, continued)
        if not plain.is_readable(check):
            continue
        echo = spelling.reading(continued_prompt_of)
        if isinstance(got := echo(EXCHANGE), Raised):
            continues = not got.message.startswith("HTTP 4")
        else:  # A turn that was ended has special tokens after it. One that was dropped is a finding.
            _, found, after = decoded(got).rpartition(EXCHANGE[1]["content"])
            continues = not (found and vocabulary.added_in(after))
        right = plain.prompts(PLAIN_CHAT)
        if not continues:
            check.lacks("prefill")
        elif isinstance(right, NotJudged) or plain.reading(prompt_of)(PLAIN_CHAT) in with_added_bos(
            model, right
        ):
            chats = Sweep(lambda: _chats(CONTENTS[: check.effort.pick(2, 3, len(CONTENTS))]))
            check.that("continued ids", echo, spelling.prompts, chats, **continued.options(decoded))
        else:
            check.blocked_by("serve.prompt", "its prompt of a plain chat is not the template's")
