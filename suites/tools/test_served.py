"""The prompt that reaches the model when a conversation with tools is sent to a server."""

import json
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.words import SPANS, span_for, words_of
from llm_conformance.harness.api import NO_CLAIM, Check, Failure, Given, Loaded, Runtime, rule
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server.answers import answers_of, explaining
from llm_conformance.suites.shared.server.readings import prompt_of
from llm_conformance.suites.shared.server.routes import require_driven
from llm_conformance.suites.shared.template import EXCHANGE
from llm_conformance.suites.tools import readings
from llm_conformance.suites.tools.asking import parsing_server
from llm_conformance.suites.tools.conversations import call, conversations
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect, body_of, dialect_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.prompts import (
    ASKED,
    most_alike,
    parting,
    sound_prompts,
    stepwise,
    stepwise_claims,
)
from llm_conformance.suites.tools.speech import Speech

SPELLED: Json = {"turns": [{"calls": [call(word='é "a"', count=1) | {"result": '{"n": 1}'}]}]}
LONGEST_SPELLED = 384


@rule("tools.prompt", stepwise_claims("prompt's length") | {"prompt's ids": "conversation"}, opens=Server)
def test_served(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Through a server, the model gets as many tokens as that prompt has, and spells back its ids."""
    if Server not in runtime.providers:
        return
    dialect = dialect_of(files, model)
    try:
        server = parsing_server(runtime, model, Speech(dialect, answers_of(model), dialect.settings).sample())
    except Unsupported as reason:  # without a parser, a server takes no tools
        check.skip(str(reason))
        return
    served = _Served(server, dialect, model)
    if isinstance(served.counting(ASKED), Raised):
        require_driven(server, files, model)
        if isinstance(server.operation(Server.chat)({"messages": EXCHANGE[:1], "max_tokens": 1}), Raised):
            check.skip(
                "its parser refuses every answer outside the chat's format, so no prompt can be counted"
            )
            return

    if check.is_listed("serve.prompt") and not served.agrees_without_tools():
        check.skip("its prompt of a plain chat is not the template's (see serve.prompt)")
        return

    def explain(failure: Failure) -> str:
        counts = f"It has {failure.actual} tokens, and the model's own template gives {failure.shown[0]}."
        return f"{counts} {served.parting(failure.input)}".strip()

    details = {
        "relation": one_of,
        "explain": explaining(lambda _: "A conversation with tools is sent.", explain),
    }
    sources = conversations(dialect, examples=4, calls=30)
    if stepwise(
        check,
        "prompt's length",
        served.counting,
        served.lengths,
        sources,
        show=lambda f: (f.expected[0], f.actual),
        **details,
    ):
        check.that(
            "prompt's ids",
            served.spelling,
            served.spellings,
            Given(check.effort.pick([], [SPELLED], [SPELLED, ONE_CALL | {"system": "Rules"}])),
            relation=one_of,
            show=lambda f: (most_alike(f.expected, f.actual), f.actual),
            # A parser may let no spelling through, and another length is for the claim before.
            void=lambda f: (
                not isinstance(f.actual, list) or served.counting(f.input) not in served.lengths(f.input)
            ),
            explain=lambda f: served.parting(f.input),
        )


class _Served:
    def __init__(self, server: Loaded, dialect: Dialect, model: Model) -> None:
        self._dialect, self._oracle, self._words = dialect, oracle_of(model), words_of(model)
        self._bos = declared_ids(model, "bos")
        self._counts: dict[str, int] = {}
        self._chat = chat = server.operation(Server.chat)
        self.counting = chat.given(lambda each: body_of(self._request(each), max_tokens=1)).then(
            readings.prompt_tokens
        )
        self.spelling = chat.given(self._spelling).then(prompt_of, words=list(self._words.spelling.values()))

    def _request(self, conversation: Json) -> Conversation:
        return self._dialect.request(conversation, self._dialect.wire_form)

    def _ids(self, conversation: Json, change: Any = None) -> list[list[int]]:
        """A server may add BOS to a prompt that has none, of which serve.prompt warns."""
        texts = sound_prompts(self._dialect, True, conversation, change)
        found = [] if texts is NO_CLAIM else [self._oracle.encode(text, parse=True) for text in texts]
        sound = [ids for ids in found if ids]
        return sound + [[bos, *ids] for ids in sound for bos in self._bos if bos != ids[0]]

    def agrees_without_tools(self) -> bool:
        request: Conversation = {**self._request(ASKED), "tools": []}
        body = {name: value for name, value in body_of(request, max_tokens=1).items() if name != "tools"}
        sound = self._ids(ASKED, lambda each: each | {"tools": []})
        return not sound or self._chat.then(readings.prompt_tokens)(body) in map(len, sound)

    def lengths(self, conversation: Json) -> Any:
        return list(dict.fromkeys(map(len, self._ids(conversation)))) or NO_CLAIM

    def _span(self, conversation: Json) -> int:
        """With room for the selector, so that the server's prompt is spelled from its beginning."""
        key = json.dumps(conversation)
        if key not in self._counts:
            self._counts[key] = count if isinstance(count := self.counting(conversation), int) else 0
        return span_for(min(max(SPANS), self._counts[key] + 8))

    def _selecting(self, request: Conversation, span: int) -> Conversation:
        first = next(each for each in request["messages"] if each["role"] == "user")
        first["content"] = f"Say {self._words.selector(span)} it"
        return request

    def _spelling(self, conversation: Json) -> Body:
        span = self._span(conversation)
        return body_of(self._selecting(self._request(conversation), span), max_tokens=2 * span)

    def spellings(self, conversation: Json, longest: int = LONGEST_SPELLED) -> Any:
        span = self._span(conversation)
        sound = self._ids(conversation, partial(self._selecting, span=span))
        return sound if sound and span <= longest and all(map(self._words.can_spell, sound)) else NO_CLAIM

    def parting(self, conversation: Json) -> str:
        """Where the prompt that the model spells parts from the right one. Nothing, if it spells none."""
        sound, spell = self.spellings(conversation, max(SPANS) - 1), self._oracle.vocabulary.spell
        if sound is NO_CLAIM or not isinstance(got := self.spelling(conversation), list):
            return ""
        *texts, text = (spell(ids).decode(errors="replace") for ids in [*sound, got])
        return "It is the same text in other tokens." if text in texts else parting(texts, text)
