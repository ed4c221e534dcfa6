"""Has a server's scripted model say an answer, and tells whether it did."""

import json
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Reply
from llm_conformance.fixtures.scripted.words import SPANS
from llm_conformance.harness.api import Failure, Loaded, NotJudged, Pipeline, Runtime
from llm_conformance.suites.shared.server.readings import prompt_of
from llm_conformance.suites.shared.server.routes import is_fatal, require_driven
from llm_conformance.suites.tools.dialect import body_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.readings import message_of
from llm_conformance.suites.tools.speech import Script, Speech

SHOW_IDS = ({"return_token_ids": True}, {"logprobs": True})  # vLLM heeds the first, llama-server the second
NO_SCRIPT = NotJudged("not-in-format", "the template cannot write that answer without ambiguity")
NO_REASONING = NotJudged("reasoning-not-parsed", "the server does not parse the plainest reasoning")
NO_BURSTS = NotJudged("stream-interval", "the server cannot give its parser several tokens at once")
CONSTRAINED = NotJudged("output-constrained", "the server's grammar forced the model off its script")


def parsing_server(runtime: Runtime, files: Loaded, speech: Speech) -> Loaded:
    """A provider that takes no `parsing` has a server that finds its parser by itself."""
    model, sample = speech.answers.model, speech.sample()
    server = runtime.open(
        model, Server, **({"parsing": sample} if "parsing" in runtime.takes(Server) else {})
    )
    if runtime.by_url:
        require_driven(server, files, model)
    return server


class Asking:
    def __init__(self, server: Loaded, speech: Speech) -> None:
        self.speech, self.chat = speech, server.operation(Server.chat)
        self.thinks = True  # false once the server is seen not to parse reasoning
        self.constrained: dict[str, bool] = {}  # by answer, of those that did not come back

    def script(self, answer: Json) -> Script:
        script = self.speech.script(answer)
        assert script
        return script

    def message(self, answer: Json) -> Any:
        if (script := self.speech.script(answer)) is None:
            return NO_SCRIPT
        if script.message["reasoning"] and not self.thinks:
            return NO_REASONING
        return NO_BURSTS if "burst" in answer and not self.bursts else script.message

    def whole_and_streamed(self, reading: Any, **more: Any) -> list[Pipeline]:
        def request(answer: Json) -> Body:
            return self.script(answer).request | more

        def streamed(answer: Json) -> Body:
            return request(answer) | ({"stream_interval": answer["burst"]} if "burst" in answer else {})

        return [
            self.chat.given(request).then(reading),
            self.chat.using(stream=True).given(streamed).then(reading),
        ]

    def excuse(self, failure: Failure) -> NotJudged | None:
        """A server's grammar can force the model to say something else, and then nothing is known."""
        if is_fatal(failure.actual):
            return None
        if (key := json.dumps(failure.input)) not in self.constrained:
            self.constrained[key] = self._is_constrained(self.script(failure.input))
        return CONSTRAINED if self.constrained[key] else None

    def _is_constrained(self, script: Script) -> bool:
        """The model says its stop token at a fixed position. So only the server can end an answer early."""
        request = script.request | self._showing
        if isinstance(reply := self.chat(request), Raised):
            return bool(self._showing) and self._fails_after_leaving(script, reply)
        if 0 < len(reply["calls"]) < len(script.message["calls"]) and reply["finish_reason"] != "length":
            return False  # whether its parser or its grammar allowed no further call, that one is lost
        if reply["ids"]:
            return self._has_other_ids(reply, script)
        return _count_of(reply) > len(script.ids) and self._counts_truly

    def _fails_after_leaving(self, script: Script, error: Raised) -> bool:
        """The parser may refuse what the grammar led to. An answer that is cut off can still show the ids."""
        if script.request["max_tokens"] <= len(script.ids):
            return False
        at_stop, before_stop = (
            self.chat(script.request | self._showing | {"max_tokens": len(script.ids) - less})
            for less in (0, 1)
        )
        if any(
            not isinstance(each, Raised) and self._has_other_ids(each, script)
            for each in (at_stop, before_stop)
        ):
            return True
        # Had the model been allowed its stop token, room for further tokens would not change the error.
        return not isinstance(before_stop, Raised) and at_stop != error

    def _has_other_ids(self, reply: Reply, script: Script) -> bool:
        answers = self.speech.answers
        said = [id for id in reply["ids"] or [] if id not in answers.stops]
        # Log probabilities leave out a token that ends within a character.
        whole = [
            id
            for at, id in enumerate(script.ids)
            if answers.vocabulary.text(script.ids[: at + 1]) is not None
        ]
        return said not in (script.ids[: len(said)], whole[: len(said)])

    @cached_property
    def _counts_truly(self) -> bool:
        """The stop token may not be counted, and a marker before it may be one too."""
        if (script := self._plain) is None or isinstance(reply := self.chat(script.request), Raised):
            return False
        return len(script.ids) - 2 <= _count_of(reply) <= len(script.ids)

    @property
    def _plain(self) -> Script | None:
        return self.speech.script(self.speech.plain(self.speech.settings[0]))

    @cached_property
    def _showing(self) -> Json:
        """What a request needs for the reply to have the model's ids, if anything does that."""
        for keys in SHOW_IDS if (script := self._plain) else ():
            if script and not isinstance(reply := self.chat(script.request | keys), Raised) and reply["ids"]:
                return keys
        return {}

    @cached_property
    def bursts(self) -> bool:
        """Whether a request can have the parser get several tokens at once."""
        if (script := self._plain) is None:
            return False
        reply = self.chat.using(stream=True)(script.request | {"stream_interval": len(script.ids)})
        usual = reply if isinstance(reply, Raised) else self.chat.using(stream=True)(script.request)
        return (
            not (isinstance(reply, Raised) or isinstance(usual, Raised))
            and 2 * reply["events"] <= usual["events"]
        )

    def comes_back(self, answer: Json) -> bool:
        whole, _ = self.whole_and_streamed(message_of)
        return not isinstance(message := self.message(answer), NotJudged) and whole(answer) == message

    def tail(self, setting: Json) -> list[int] | None:
        """The ids behind a user's message, as the model spells them. Some parsers let no spelling through."""
        answers = self.speech.answers
        reply = self.chat(body_of(self.speech.dialect.asking({}, setting), max_tokens=2 * SPANS[0]))
        ids = [] if isinstance(reply, Raised) else prompt_of(reply, list(answers.words.spelling.values()))
        ends = range(len(ids), 0, -1) if isinstance(ids, list) else ()
        return next(
            (ids[at:] for at in ends if answers.vocabulary.spell(ids[:at]).endswith(b"Question")), None
        )


def _count_of(reply: Reply) -> int:
    count = reply["usage"].get("completion_tokens") if isinstance(reply["usage"], dict) else None
    return count if isinstance(count, int) else 0
