"""Has the scripted model spell the prompt that it received, and says what that prompt should be."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.facts import declared_ids
from llm_conformance.fixtures.formats.messages import in_parts
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.words import SPANS, span_for
from llm_conformance.harness.api import Check, Loaded, NotJudged, Pipeline
from llm_conformance.suites.shared.server.readings import prompt_of
from llm_conformance.suites.shared.server.routes import Route, is_fatal
from llm_conformance.suites.shared.template import renderer, unasked_variables
from llm_conformance.suites.shared.text.expected import declared_frame, ids_of

SECOND_PART = "More"
PLAIN_CHAT = [{"role": "user", "content": "One"}]
NO_PROMPT = NotJudged("no-expected-prompt", "the model's files do not determine the prompt's ids")
NO_ECHO = NotJudged("prompt-not-echoable", "the scripted model cannot echo that prompt")
UNREADABLE_ECHO = NotJudged("echo-unreadable", "the model's echo of its prompt could not be decoded")


class Spelling:
    """For one route. An input is a chat's messages, or a completion's text."""

    def __init__(self, route: Route, files: Loaded, model: Model, parts: int = 0, spare: int = 3) -> None:
        """The last content is sent in so many `parts`. `spare` tokens are spelled from before the prompt."""
        self.route, self._model, self._parts, self._spare = route, model, parts, spare
        self._encode = ids_of(oracle_of(model), True)
        unasked = unasked_variables(model) if route.chat else []
        self._renderers = [renderer(files, model, **each) for each in unasked]

    def is_readable(self, check: Check) -> bool:
        """A spelling has no opening, and a parser that waits for one may keep the words or refuse them."""
        if not self.route.opening:
            return True
        echo = self.reading(prompt_of)(PLAIN_CHAT)
        if isinstance(echo, list) or is_fatal(echo):
            return True
        check.lacks("unformatted-answers")
        return False

    def reading(self, step: Callable[..., Any]) -> Pipeline:
        words = list(self.route.words.spelling.values())
        return self.route.operation.given(self.request).then(step, words=words)

    def request(self, input: Any) -> Body:
        input, span = self._with_selector(input)
        if self.route.chat and (self._parts or self.route.parts):
            *earlier, last = in_parts(input)
            last["content"] += [{"type": "text", "text": SECOND_PART}] * (self._parts > 1)
            input = [*(earlier if self.route.parts else input[:-1]), last]
        return self.route.request(input, 2 * span)

    def prompts(self, input: Any) -> Any:
        """The ids of each sound prompt."""
        if not self._prompts(input):
            return NO_PROMPT
        input, span = self._with_selector(input)
        prompts, words = self._prompts(input), self.route.words
        selectors = [words.selectors[id] for id in (prompts or [[]])[0] if id in words.selectors]
        as_meant = selectors == [words.selector(span)] * (span != SPANS[0])
        fits = prompts and max(map(len, prompts)) < span <= self.route.longest
        return prompts if fits and as_meant and all(map(words.can_spell, prompts)) else NO_ECHO

    def _with_selector(self, input: Any) -> tuple[Any, int]:
        """A longer prompt names its span inside its last text, whose edges stay as they are."""

        def needed(input: Any) -> int:
            own = max(map(len, self._prompts(input)), default=0) + self._spare
            # What a server's template adds behind a message, it may add before it too.
            more = 2 * self.route.surplus * (len(input) if self.route.chat else 1)
            return min(max(SPANS), max(own, min(own + more, self.route.longest)))

        def placed(span: int) -> Any:
            text = input[-1]["content"] if self.route.chat else input
            # The text stays whole, since a cut would make seams that the input does not show.
            text = f"{text[:8]} a {self.route.words.selector(span)} {text}"
            return [*input[:-1], input[-1] | {"content": text}] if self.route.chat else text

        if needed(input) <= SPANS[0]:
            return input, SPANS[0]
        span = span_for(max(needed(placed(max(SPANS))), SPANS[0] + 1))
        return placed(span), span

    def _prompts(self, input: Any) -> list[list[int]]:
        if not self.route.chat:
            ids = self._encode(input) if input else NO_PROMPT
            if isinstance(ids, NotJudged):
                return []
            return [before + ids + after for before, after in _frames(self._model)]
        # The protocol does not say what stands between two parts.
        joints = [joint + SECOND_PART for joint in ("", "\n", " ")] if self._parts > 1 else [""]
        chats = [[*input[:-1], input[-1] | {"content": input[-1]["content"] + joint}] for joint in joints]
        texts = [render(chat) for render in self._renderers for chat in chats]
        # A server may rescue a system message that the template would drop.
        if not all(isinstance(text, str) for text in texts) or (
            input[0]["role"] == "system" and self._drops_system()
        ):
            return []
        return self._encoded(list(dict.fromkeys(texts)))

    def _encoded(self, texts: list[Any]) -> list[list[int]]:
        """Nothing, unless the ids of each text are known."""
        prompts = list(map(self._encode, texts))
        return [] if any(isinstance(each, NotJudged) for each in prompts) else prompts

    def _drops_system(self) -> bool:
        chat = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Question"}]
        return "Rules" not in str(self._renderers[0](chat))


def with_added_bos(model: Model, prompts: list[list[int]]) -> list[list[int]]:
    """A server may add BOS to a prompt that has none, of which serve.prompt warns."""
    return prompts + [[bos, *ids] for ids in prompts for bos in declared_ids(model, "bos") if bos != ids[0]]


@cache
def _frames(model: Model) -> list[tuple[list[int], list[int]]]:
    try:
        return [declared_frame(model)]
    except Unsupported:  # the files do not settle it
        bos = oracle_of(model).vocabulary.ids.get(model.token("bos") or "")
        return [([], [])] if bos is None else [([], []), ([bos], [])]
