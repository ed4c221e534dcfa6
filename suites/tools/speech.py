"""What the scripted model must say for an answer, and the message that a server should make of that."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.values import Body, Sample
from llm_conformance.fixtures.scripted.words import encoder_of, span_for
from llm_conformance.suites.shared.server.answers import Answers
from llm_conformance.suites.tools.dialect import Dialect, body_of
from llm_conformance.suites.tools.messages import PLAIN_CALL, Json, map_strings, strings_in, tools_for

LONGEST = 384  # tokens of a script
PLAIN: Json = {"content": "A plain answer, of some ten tokens or so"}
ONE: Json = {"calls": [PLAIN_CALL]}


@dataclass(frozen=True)
class Script:
    text: str
    ids: list[int]  # with the stop token
    message: Json
    request: Body


@dataclass(frozen=True, eq=False)
class Speech:
    dialect: Dialect
    answers: Answers
    settings: list[Json]  # those of the template's switches that may be used
    after: int | None = None  # how many tokens follow a message, where a server has a template of its own
    _scripts: dict[str, Script | None] = field(default_factory=dict, init=False)

    def script(self, answer: Json) -> Script | None:
        """None if the template cannot spell the answer, or not without ambiguity."""
        if (key := json.dumps(answer)) not in self._scripts:
            self._scripts[key] = self._script(answer)
        return self._scripts[key]

    def plain(self, setting: Json) -> Json:
        """The plainest answer that can be said under a setting, if any can."""
        answer = PLAIN | {"switches": setting}
        return answer if self.script(answer) else answer | {"reasoning": "Some thought"}

    def sample(self) -> Sample:
        if (script := self.script(ONE)) is None:
            raise Unsupported("the chat template writes no call that goes on from its own prompt")
        has_tokens = all(each in self.answers.vocabulary.ids for each in self.dialect.markers[:1])
        return {
            "tools": tools_for([PLAIN_CALL]),
            "text": script.text,
            "call": PLAIN_CALL,
            "has_tokens": has_tokens,
        }

    def _script(self, answer: Json) -> Script | None:
        turn = {key: answer[key] for key in ("reasoning", "content", "calls") if answer.get(key)}
        turn = {key: value for key, value in turn.items() if key == "calls" or value.strip()}
        if not (turn.keys() - {"reasoning"} and tools_for(turn.get("calls", []))) or self._holds_marker(turn):
            return None
        settings = [each for each in self.settings if each == answer.get("switches", each)]
        kept = [(said, each) for each in settings if (said := self._as_spelled(turn, each))]
        if not kept:
            return None
        turn, setting = max(kept, key=lambda pair: len(pair[0]))
        text = self._without_end(self.dialect.spell(turn, setting) or "", setting, "calls" in turn)
        ids = self._ids(text, answer.get("piece"))
        if not 0 < len(ids) <= LONGEST or not self.answers.can_say(ids):
            return None
        message = {
            "reasoning": turn.get("reasoning", "").strip(),
            "content": turn.get("content", "").strip(),
            "calls": [{key: call[key] for key in ("name", "arguments")} for call in turn.get("calls", [])],
            "finish_reason": "tool_calls" if "calls" in turn else "stop",
        }
        request = body_of(self.dialect.asking(turn, setting), max_tokens=answer.get("cut", len(ids) + 3))
        after = len(self.tail(setting)) if self.after is None else self.after
        request["messages"] = [{"role": "user", "content": self.answers.words.say(ids, after)}]
        return Script(text, ids, message, request) if answer.get("cut", 0) < len(ids) else None

    def _as_spelled(self, turn: Json, setting: Json) -> Json | None:
        """Less what the template leaves out, or spells as it would something else."""
        if (text := self.dialect.spell(turn, setting)) is None:
            return None
        calls = turn.get("calls", [])
        others = [{key: value for key, value in turn.items() if key != "reasoning"}]
        if calls:
            bare = {key: value for key, value in turn.items() if key != "content"}
            others += [
                bare,
                turn | {"calls": calls[:-1] or calls},
                turn | {"calls": map_strings(calls, str.strip)},
            ]
            others += [bare | {"reasoning": turn["content"]}] if "content" in turn else []
        for other in others:
            if other != turn and self.dialect.spell(other, setting) == text:
                return self._as_spelled(other, setting)
        return turn

    def _holds_marker(self, turn: Json) -> bool:
        """Only a JSON string can hold a marker, and none can hold a special token."""
        vocabulary = self.answers.vocabulary
        free = turn | {"calls": []} if self.quotes else turn
        return any(marker in text for text in strings_in(free) for marker in self.dialect.markers) or any(
            token.special for text in strings_in(turn) for token in vocabulary.added_in(text)
        )

    @cached_property
    def quotes(self) -> bool:
        """Whether the format writes a string argument as JSON."""
        turn = {"calls": [{"name": "look_up", "arguments": {"word": 'a"\n'}}]}
        return any(json.dumps('a"\n') in (self.dialect.spell(turn, each) or "") for each in self.settings)

    def _without_end(self, text: str, setting: Json, calls: bool) -> str:
        """The model's stop token stands for whatever ends a turn in the template."""
        for stop in map(self.answers.vocabulary.show, self.answers.stops):
            if stop in text:
                return text[: text.index(stop) + len(stop)]
        end = (self.dialect.spell({}, setting) or "").rpartition("Answer")[2].strip()
        if end and text.rstrip().endswith(end):
            return text.rstrip().removesuffix(end)
        # A call may have an end of its own, which comes once however many calls there are.
        [last] = re.findall(r"<[^<>\s]+>\s*$", text) or [""]
        two = self.dialect.spell({"calls": [PLAIN_CALL] * 2}, setting) or ""
        is_end = calls and two.count(last.strip()) == 1 and last.strip() not in self.answers.vocabulary.ids
        return text.removesuffix(last) if is_end else text

    def _ids(self, text: str, piece: int | None) -> list[int]:
        """With `piece`, no token but an added one is longer than so many characters."""
        vocabulary, encode = self.answers.vocabulary, encoder_of(self.answers.model)
        ids: list[int] = []
        while text:
            added = next(iter(vocabulary.added_in(text)), None)
            plain = text[: text.index(added.text)] if added else text
            for start in range(0, len(plain), width := piece or len(text)):
                part = plain[start : start + width]
                own = encode(part)
                ids += own if vocabulary.spell(own) == part.encode() else self.answers.encode(part)
            ids += [vocabulary.ids[added.text]] if added else []
            text = text[len(plain) + len(added.text) :] if added else ""
        return ids if set(ids[-1:]) & set(self.answers.stops) else [*ids, self.answers.stops[0]]

    def tail(self, setting: Json) -> list[int]:
        """The ids that the template puts behind a user's message."""
        last, word = next(iter(self.answers.words.carriers.items()))
        request = self.dialect.asking({}, setting)
        request["messages"] = [{"role": "user", "content": f"Say {word}"}]
        ids = encoder_of(self.answers.model)(self.dialect.render(request) or "")
        if last not in ids or span_for(len(ids) - ids.index(last)) > LONGEST:
            raise Unsupported("the chat template does not end its prompt soon after the user's message")
        return ids[ids.index(last) + 1 :]
