"""The prompt that reaches the model when a conversation with tools is sent to a server."""

import json
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Lacks, Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.words import SPANS, span_for, words_of
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Runtime, plain_summary, rule
from llm_conformance.suites.shared.prompts import most_alike, parting
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server.answers import answers_of, explaining
from llm_conformance.suites.shared.server.readings import prompt_of
from llm_conformance.suites.shared.server.routes import is_fatal, require_driven
from llm_conformance.suites.shared.server.spelling import NO_ECHO, NO_PROMPT, UNREADABLE_ECHO, with_added_bos
from llm_conformance.suites.shared.template import EXCHANGE
from llm_conformance.suites.tools import readings
from llm_conformance.suites.tools.asking import parsing_server
from llm_conformance.suites.tools.conversations import call, conversations
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect, body_of, dialect_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.prompts import ASKED, sound_prompts, stepwise, stepwise_claims
from llm_conformance.suites.tools.speech import Speech

SPELLED: Json = {"turns": [{"calls": [call(word='é "a"', count=1) | {"result": '{"n": 1}'}]}]}
LONGEST_SPELLED = 384
SAME_TEXT = "It is the same text in other tokens."
OTHER_LENGTH = NotJudged("other-length", "the prompt has another length, which the claim on lengths reports")


@rule("tools.prompt", stepwise_claims("prompt's length") | {"prompt's ids": "conversation"}, opens=Server)
def test_served(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Through a server, the model gets as many tokens as that prompt has, and spells back its ids."""
    if not runtime.provides(Server):
        return
    dialect = dialect_of(files, model)
    # Without a parser, a server takes no tools.
    server = parsing_server(runtime, files, Speech(dialect, answers_of(model), dialect.settings))
    served = _Served(server, dialect, model)
    if isinstance(count := served.counting(ASKED), Raised):
        route = require_driven(server, files, model)
        plain = server.operation(Server.chat)({"messages": EXCHANGE[:1], "max_tokens": 1})
        if route and route.opening and isinstance(plain, Raised) and not is_fatal(plain):
            raise Lacks("unformatted-answers")
    if isinstance(count, int) and served.has_another_template():
        check.blocked_by("serve.prompt", "its prompt of a plain chat is not the template's")
        return

    def explain(failure: Failure) -> str:
        counts = f"It has {failure.actual} tokens, and the model's own template gives {failure.shown[0]}."
        return f"{counts} {served.parting(failure.input)}".strip()

    def excuse(failure: Failure) -> NotJudged | None:
        if is_fatal(failure.actual):
            return None
        if not isinstance(failure.actual, list):  # a parser may let no echo through
            return UNREADABLE_ECHO
        return None if served.has_length(failure.input) else OTHER_LENGTH

    if stepwise(
        check,
        "prompt's length",
        served.counting,
        served.lengths,
        conversations(dialect, examples=4, calls=30),
        is_harmless=served.has_same_text,
        relation=readings.has_length,
        show=lambda f: (f.expected["lengths"][0], f.actual),
        explain=explaining(lambda _: "A conversation with tools is sent.", explain),
    ):
        check.that(
            "prompt's ids",
            served.spelling,
            served.spellings,
            Given(check.effort.pick([], [SPELLED], [SPELLED, ONE_CALL | {"system": "Rules"}])),
            relation=one_of,
            show=lambda f: (most_alike(f.expected, f.actual), f.actual),
            excuse=excuse,
            explain=lambda f: plain_summary(f) if f.raised else served.parting(f.input),
        )


class _Served:
    def __init__(self, server: Loaded, dialect: Dialect, model: Model) -> None:
        self._dialect, self._model = dialect, model
        self._oracle, self._words = oracle_of(model), words_of(model)
        self._partings: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._chat = chat = server.operation(Server.chat)
        self.counting = chat.given(lambda each: body_of(self._request(each), max_tokens=1)).then(
            readings.prompt_tokens
        )
        self.spelling = chat.given(self._spelling).then(prompt_of, words=list(self._words.spelling.values()))

    def _request(self, conversation: Json) -> Conversation:
        return self._dialect.request(conversation, self._dialect.wire_form)

    def _ids(self, conversation: Json, change: Any = None) -> list[list[int]]:
        texts = sound_prompts(self._dialect, True, conversation, change)
        found = (
            [] if isinstance(texts, NotJudged) else [self._oracle.encode(text, parse=True) for text in texts]
        )
        return with_added_bos(self._model, [ids for ids in found if ids])

    def has_another_template(self) -> bool:
        """Whether even a chat without tools is wrong, and by more than its tokenization."""
        return not (self.has_length(ASKED) or self._agrees_without_tools() or self.has_same_text(ASKED))

    def _agrees_without_tools(self) -> bool:
        request: Conversation = {**self._request(ASKED), "tools": []}
        body = {name: value for name, value in body_of(request, max_tokens=1).items() if name != "tools"}
        sound = self._ids(ASKED, lambda each: each | {"tools": []})
        return not sound or self._chat.then(readings.prompt_tokens)(body) in map(len, sound)

    def lengths(self, conversation: Json) -> Any:
        """With the prompts' texts, by which the ledger tells one wrong length from another."""
        if isinstance(prompts := sound_prompts(self._dialect, True, conversation), NotJudged):
            return prompts
        lengths = list(dict.fromkeys(map(len, self._ids(conversation))))
        return {"lengths": lengths, "prompts": prompts} if lengths else NO_PROMPT

    def has_length(self, conversation: Json) -> bool:
        return self.counting(conversation) in map(len, self._ids(conversation))

    def has_same_text(self, conversation: Json) -> bool:
        return self.parting(conversation) == SAME_TEXT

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
        return sound if sound and span <= longest and all(map(self._words.can_spell, sound)) else NO_ECHO

    def parting(self, conversation: Json) -> str:
        """Where the prompt that the model spells parts from the right one. Nothing, if it spells none."""
        if (key := json.dumps(conversation)) not in self._partings:  # an echo takes seconds
            self._partings[key] = self._parting(conversation)
        return self._partings[key]

    def _parting(self, conversation: Json) -> str:
        sound, spell = self.spellings(conversation, max(SPANS) - 1), self._oracle.vocabulary.spell
        if isinstance(sound, NotJudged) or not isinstance(got := self.spelling(conversation), list):
            return ""
        *texts, text = (spell(ids).decode(errors="replace") for ids in [*sound, got])
        return SAME_TEXT if text in texts else parting(texts, text)
