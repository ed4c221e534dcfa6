"""Has a server's scripted model say an answer, and tells whether it did."""

import json
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Sample
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.words import SPANS
from llm_conformance.harness.api import NO_CLAIM, Failure, Loaded, Pipeline, Runtime
from llm_conformance.suites.shared.server.readings import prompt_of
from llm_conformance.suites.tools.dialect import body_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.readings import message_of
from llm_conformance.suites.tools.speech import Script, Speech

SHOW_IDS = ({"return_token_ids": True}, {"logprobs": True})  # vLLM heeds the first, llama-server the second


def parsing_server(runtime: Runtime, model: Model, sample: Sample) -> Loaded:
    """A provider that takes no `parsing` has a server that finds its parser by itself."""
    return runtime.open(model, Server, **({"parsing": sample} if "parsing" in runtime.takes(Server) else {}))


class Asking:
    def __init__(self, server: Loaded, speech: Speech) -> None:
        self.speech, self.chat = speech, server.operation(Server.chat)
        self.thinks = True  # false once the server is seen not to parse reasoning
        self.steered: dict[str, bool] = {}  # by answer, of those that did not come back

    def script(self, answer: Json) -> Script:
        script = self.speech.script(answer)
        assert script
        return script

    def message(self, answer: Json) -> Any:
        script = self.speech.script(answer)
        if script is None or (script.message["reasoning"] and not self.thinks):
            return NO_CLAIM
        return script.message if "burst" not in answer or self.bursts else NO_CLAIM

    def whole_and_streamed(self, reading: Any, **more: Any) -> list[Pipeline]:
        def request(answer: Json) -> Body:
            return self.script(answer).request | more

        def streamed(answer: Json) -> Body:
            return request(answer) | ({"stream_interval": answer["burst"]} if "burst" in answer else {})

        return [
            self.chat.given(request).then(reading),
            self.chat.using(stream=True).given(streamed).then(reading),
        ]

    def was_steered(self, failure: Failure) -> bool:
        """Whether the model said something else, as a server's grammar can force it to."""
        if (key := json.dumps(failure.input)) not in self.steered:
            script = self.script(failure.input)
            self.steered[key] = not (failure.raised and failure.raised.type in Raised.FATAL) and self._strays(
                script
            )
        return self.steered[key]

    def _strays(self, script: Script) -> bool:
        reply = self.chat(script.request | self._showing)
        if isinstance(reply, Raised):
            # If all but the stop token is parsed, a grammar has kept the model from ending there.
            limit = {"max_tokens": min(len(script.ids) - 1, script.request["max_tokens"])}
            early = self.chat(script.request | self._showing | limit) if self._showing else reply
            return not isinstance(early, Raised) and bool(early["calls"])
        ids = script.ids[: script.request["max_tokens"]]
        if reply["ids"]:  # log probabilities leave out a token that ends within a character
            spell = self.speech.answers.vocabulary.text
            whole = [id for at, id in enumerate(ids) if spell(ids[: at + 1]) is not None]
            return reply["ids"] not in (ids[: len(reply["ids"])], whole[: len(reply["ids"])])
        # The stop token may not be counted, and a marker before it may be one too.
        count = (reply["usage"] or {}).get("completion_tokens")
        return isinstance(count, int) and not len(ids) - 2 <= count <= len(ids)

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
        return self.message(answer) is not NO_CLAIM and whole(answer) == self.message(answer)

    def tail(self, setting: Json) -> list[int] | None:
        """The ids behind a user's message, as the model spells them. Some parsers let no spelling through."""
        answers = self.speech.answers
        reply = self.chat(body_of(self.speech.dialect.asking({}, setting), max_tokens=2 * SPANS[0]))
        ids = [] if isinstance(reply, Raised) else prompt_of(reply, list(answers.words.spelling.values()))
        ends = range(len(ids), 0, -1) if isinstance(ids, list) else ()
        return next(
            (ids[at:] for at in ends if answers.vocabulary.spell(ids[:at]).endswith(b"Question")), None
        )
