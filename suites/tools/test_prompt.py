"""The prompt that a runtime makes of a conversation with tools."""

import json
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.roles import Server, Tokenizer
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.words import SPANS, span_for, words_of
from llm_conformance.harness.api import NO_CLAIM, Check, Failure, Given, Loaded, Runtime, kind_of_change, rule
from llm_conformance.suites.relations import one_of
from llm_conformance.suites.serve.answers import answers_of, explaining
from llm_conformance.suites.serve.readings import prompt_of
from llm_conformance.suites.serve.routes import require_driven
from llm_conformance.suites.template import EXCHANGE
from llm_conformance.suites.tools import readings
from llm_conformance.suites.tools.asking import parsing_server
from llm_conformance.suites.tools.conversations import call, conversations
from llm_conformance.suites.tools.dialect import ONE_CALL, Dialect, body_of, dialect_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.speech import Speech

ASKED: Json = {"turns": []}
SPELLED: Json = {"turns": [{"calls": [call(word='é "a"', count=1) | {"result": '{"n": 1}'}]}]}
LONGEST_SPELLED = 384


def _prompts(dialect: Dialect, wire: bool, conversation: Json, change: Any = None) -> Any:
    """Each sound one. A server has choices as it turns the protocol's messages into the template's."""
    own = dialect.form
    if not dialect.request(conversation)["tools"]:
        return NO_CLAIM
    variants = [(conversation, own)]
    if wire:
        keys = [own.reasoning] + [()] * (own.reasoning != ("reasoning_content",))
        variants += [
            (
                conversation | {"parts": parts},
                replace(own, no_content=empty, reasoning=key, named_results=named),
            )
            for parts, empty, key, named in product(
                {False, bool(conversation.get("parts"))}, ("", None), keys, (True, False)
            )
        ]
    requests = [dialect.request(*each) for each in variants]
    first, *others = [dialect.render(change(each) if change else each) for each in requests]
    return NO_CLAIM if first is None else list(dict.fromkeys(filter(None, [first, *others])))


def _nearest(sound: list[Any], actual: Any) -> Any:
    return max(sound, key=lambda each: readings.common_length(each, actual))


def _parting(sound: list[str], got: str) -> str:
    right = _nearest(sound, got)
    at = max(0, readings.common_length(right, got) - 20)
    return (
        f"The prompt has {got[at : at + 70]!r}, where the model's own template gives {right[at : at + 70]!r}."
    )


def _stepwise(check: Check, label: str, pipeline: Any, expected: Any, sources: Any, **details: Any) -> bool:
    """What goes wrong with any tool, or with any call, would else be found in every conversation."""
    for name, plain in (("tools", ASKED), ("a call", ONE_CALL)):
        if expected(plain) is not NO_CLAIM and not check.control(
            f"{label} with {name}", pipeline, expected, plain, **details
        ):
            return False
    check.that(label, pipeline, expected, *sources, **details)
    return True


def _claims(label: str) -> dict[str, str]:
    return dict.fromkeys((label, f"{label} with tools", f"{label} with a call"), "conversation")


@rule("tools.prompt", _claims("prompt"))
def test_prompt(tokenizer: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A conversation with tools, calls, results and reasoning gives the model's own template's prompt."""
    dialect, bos = dialect_of(files, model), model.token("bos") or ""
    for operation in tokenizer.operations(Tokenizer.conversation, own_format=False):
        wire = operation.traits["wire_form"]

        def expected(
            conversation: Json, wire: bool = wire, omits: bool = operation.traits["omits_bos"]
        ) -> Any:
            sound = _prompts(dialect, wire, conversation)
            return (
                sound
                if sound is NO_CLAIM or not omits
                else [*sound, *(each.removeprefix(bos) for each in sound)]
            )

        _stepwise(
            check,
            "prompt",
            operation.given(partial(dialect.request, form=dialect.wire_form if wire else None)),
            expected,
            conversations(dialect),
            relation=one_of,
            show=lambda f: (_nearest(f.expected, f.actual), f.actual),
            kind=lambda f: kind_of_change(*f.shown),
            explain=lambda f: (
                f"It fails on a conversation that the template takes: {f.raised}"
                if f.raised
                else _parting(f.expected, f.actual)
            ),
        )


@rule("tools.prompt", _claims("prompt's length") | {"prompt's ids": "conversation"}, opens=Server)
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
            check.skip("its parser takes only answers in the chat's format, and a prompt is counted with any")
            return

    def explain(failure: Failure) -> str:
        counts = f"It has {failure.actual} tokens, and the model's own template gives {failure.shown[0]}."
        return f"{counts} {served.parting(failure.input)}".strip()

    details = {
        "relation": one_of,
        "explain": explaining(lambda _: "A conversation with tools is sent.", explain),
    }
    sources = conversations(dialect, examples=4, calls=30)
    if _stepwise(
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
            show=lambda f: (_nearest(f.expected, f.actual), f.actual),
            # A parser may let no spelling through, and another length is for the claim before.
            void=lambda f: (
                not isinstance(f.actual, list) or served.counting(f.input) not in served.lengths(f.input)
            ),
            explain=lambda f: served.parting(f.input),
        )


class _Served:
    def __init__(self, server: Loaded, dialect: Dialect, model: Model) -> None:
        self._dialect, self._oracle, self._words = dialect, oracle_of(model), words_of(model)
        self._bos = self._oracle.vocabulary.ids.get(model.token("bos") or "")
        self._counts: dict[str, int] = {}
        chat = server.operation(Server.chat)
        self.counting = chat.given(lambda each: body_of(self._request(each), max_tokens=1)).then(
            readings.prompt_tokens
        )
        self.spelling = chat.given(self._spelling).then(prompt_of, words=list(self._words.spelling.values()))

    def _request(self, conversation: Json) -> Conversation:
        return self._dialect.request(conversation, self._dialect.wire_form)

    def _ids(self, conversation: Json, change: Any = None) -> list[list[int]]:
        """A server may add BOS to a prompt that has none, of which serve.prompt warns."""
        texts = _prompts(self._dialect, True, conversation, change)
        found = [] if texts is NO_CLAIM else [self._oracle.encode(text, parse=True) for text in texts]
        sound = [ids for ids in found if ids]
        return sound + [[self._bos, *ids] for ids in sound if self._bos not in (None, ids[0])]  # type: ignore[list-item]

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
        return "It is the same text in other tokens." if text in texts else _parting(texts, text)
