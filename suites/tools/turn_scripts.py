"""Turns an assistant turn into tokens for the scripted model, and the message that a server should parse.

A test case is a turn (see messages.py) that may also have these keys:

- `switches`: the template switches to use. By default, the first setting that renders most of the turn.
- `piece`: the output is split into tokens of at most this many characters. Added tokens stay whole.
- `burst`: the server's parser gets this many tokens at a time, through `stream_interval`.
- `variation`: the calls are written in one of the other ways that variations.py lists.
- `cut`: `max_tokens` truncates the output after this many tokens.
"""

import contextlib
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.values import Body, Sample
from llm_conformance.fixtures.scripted.control_words import script_encoder, smallest_span
from llm_conformance.suites.shared.json_schemas import is_valid
from llm_conformance.suites.shared.server.scripted_model import ScriptedModel
from llm_conformance.suites.tools.messages import (
    SIMPLE_CALL,
    Json,
    map_strings,
    parameters_schema,
    strings_in,
    tools_for,
)
from llm_conformance.suites.tools.tool_template import CALL_TURN, ToolTemplate, chat_completions_body
from llm_conformance.suites.tools.variations import vary

MAX_TURN_TOKENS = 384
TEXT_TURN: Json = {"content": "A plain answer, of some ten tokens or so"}


@dataclass(frozen=True)
class TurnScript:
    text: str  # what the model generates
    ids: list[int]  # including the stop token
    expected_message: Json
    request: Body  # makes the model generate the ids


@dataclass(frozen=True, eq=False)
class TurnScriptBuilder:
    template: ToolTemplate
    scripted: ScriptedModel
    switch_settings: list[Json]  # those that may be used
    # How many tokens follow the user's message, if the server's template differs from the model's in that.
    suffix_length: int | None = None
    _cache: dict[str, TurnScript | None] = field(default_factory=dict, init=False)

    def build(self, case: Json) -> TurnScript | None:
        """None if the template cannot render the turn, or only ambiguously."""
        if (key := json.dumps(case)) not in self._cache:
            self._cache[key] = self._build_uncached(case)
        return self._cache[key]

    def simplest_case(self, switches: Json) -> Json:
        return TEXT_TURN | {"switches": switches}

    def sample_call(self) -> Sample:
        """A rendered call, by which an adapter can choose a parser."""
        if (script := self.build(CALL_TURN)) is None:
            raise Unsupported(
                "the chat template's rendering of a tool call does not continue its generation prompt"
            )
        has_tokens = all(marker in self.scripted.vocabulary.ids for marker in self.template.markers[:1])
        return {
            "tools": tools_for([SIMPLE_CALL]),
            "text": script.text,
            "call": SIMPLE_CALL,
            "has_tokens": has_tokens,
        }

    def _build_uncached(self, case: Json) -> TurnScript | None:
        turn = {key: case[key] for key in ("reasoning", "content") if (case.get(key) or "").strip()}
        if case.get("calls"):
            turn["calls"] = case["calls"]
        if "content" not in turn and "calls" not in turn:
            return None
        if not tools_for(turn.get("calls", [])) or self._contains_marker(turn):
            return None
        settings = [
            switches for switches in self.switch_settings if switches == case.get("switches", switches)
        ]
        candidates = [
            (part, switches) for switches in settings if (part := self._rendered_part(turn, switches))
        ]
        if not candidates:  # a prompt that opens a reasoning block may need one
            return None if "reasoning" in turn else self.build(case | {"reasoning": "Some thought"})
        turn, switches = max(candidates, key=lambda pair: len(pair[0]))
        if self._has_ambiguous_argument(turn, switches):
            return None
        text = self._strip_turn_end(
            self.template.render_turn(turn, switches) or "", switches, "calls" in turn
        )
        if "variation" in case:
            text, usual = vary(text, case["variation"]), text
            if text == usual:
                return None
        ids = self._tokenize(text, case.get("piece"))
        if not 0 < len(ids) <= MAX_TURN_TOKENS or not self.scripted.can_generate(ids):
            return None
        message = {
            "reasoning": turn.get("reasoning", "").strip(),
            "content": turn.get("content", "").strip(),
            "calls": [{key: call[key] for key in ("name", "arguments")} for call in turn.get("calls", [])],
            "finish_reason": "tool_calls" if "calls" in turn else "stop",
        }
        max_tokens = case.get("cut", len(ids) + 3)
        request = chat_completions_body(self.template.request_before(turn, switches), max_tokens=max_tokens)
        suffix_length = len(self.suffix_ids(switches)) if self.suffix_length is None else self.suffix_length
        prompt = self.scripted.control_words.prompt_for(ids, suffix_length)
        request["messages"] = [{"role": "user", "content": prompt}]
        return TurnScript(text, ids, message, request) if case.get("cut", 0) < len(ids) else None

    def _rendered_part(self, turn: Json, switches: Json) -> Json | None:
        """The turn without anything that the template drops, or renders exactly like something else."""
        if (text := self.template.render_turn(turn, switches)) is None:
            return None
        simpler_turns = [{key: value for key, value in turn.items() if key != "reasoning"}]
        if calls := turn.get("calls"):
            without_content = {key: value for key, value in turn.items() if key != "content"}
            simpler_turns += [
                without_content,
                turn | {"calls": calls[:-1] or calls},
                turn
                | {
                    "calls": [
                        call | {"arguments": map_strings(call["arguments"], str.strip)} for call in calls
                    ]
                },
            ]
            if "content" in turn:
                simpler_turns.append(without_content | {"reasoning": turn["content"]})
        for simpler in simpler_turns:
            if simpler != turn and self.template.render_turn(simpler, switches) == text:
                return self._rendered_part(simpler, switches)
        return turn

    def _has_ambiguous_argument(self, turn: Json, switches: Json) -> bool:
        """If the format does not quote strings: whether a schema allows both 1 and "1", or the like."""
        as_text, as_number = (
            self.template.render_turn({"calls": [SIMPLE_CALL | {"arguments": {"word": value}}]}, switches)
            for value in ("12", 12)
        )
        return as_text == as_number and any(
            is_valid(call["arguments"] | {name: other}, parameters_schema(call))
            for call in turn.get("calls", [])
            for name, value in call["arguments"].items()
            for other in _values_that_read_alike(value)
        )

    def _contains_marker(self, turn: Json) -> bool:
        """A marker is unambiguous only inside a JSON string, and a special token never is."""
        turn = turn | {"calls": [call["arguments"] for call in turn.get("calls", [])]}
        unquoted = turn | {"calls": []} if self.arguments_are_json else turn
        if any(marker in text for text in strings_in(unquoted) for marker in self.template.markers):
            return True
        return any(
            token.special
            for text in strings_in(turn)
            for token in self.scripted.vocabulary.added_tokens_in(text)
        )

    @cached_property
    def arguments_are_json(self) -> bool:
        """Whether the template renders a string argument as a JSON string."""
        value = 'a"\n'
        turn = {"calls": [{"name": "look_up", "arguments": {"word": value}}]}
        rendered = (self.template.render_turn(turn, switches) or "" for switches in self.switch_settings)
        return any(json.dumps(value) in text for text in rendered)

    def _strip_turn_end(self, text: str, switches: Json, has_calls: bool) -> str:
        """Truncates the text after a stop token. Without one, removes the template's own end of turn."""
        vocabulary = self.scripted.vocabulary
        for stop in map(vocabulary.token_text, self.scripted.stop_ids):
            if stop in text:
                return text[: text.index(stop) + len(stop)]
        end = (self.template.render_turn({}, switches) or "").rpartition("Answer")[2].strip()
        if end and text.rstrip().endswith(end):
            return text.rstrip().removesuffix(end)
        # A turn with calls may have its own end marker, which occurs once however many calls there are.
        [last_marker] = re.findall(r"<[^<>\s]+>\s*$", text) or [""]
        two_calls = self.template.render_turn({"calls": [SIMPLE_CALL] * 2}, switches) or ""
        if (
            has_calls
            and two_calls.count(last_marker.strip()) == 1
            and last_marker.strip() not in vocabulary.ids
        ):
            return text.removesuffix(last_marker)
        return text

    def _tokenize(self, text: str, max_token_length: int | None) -> list[int]:
        """The length limit is in characters, and does not apply to added tokens. Ends with a stop token."""
        vocabulary, encode = self.scripted.vocabulary, script_encoder(self.scripted.model)
        ids: list[int] = []
        while text:
            added = next(iter(vocabulary.added_tokens_in(text)), None)
            ordinary = text[: text.index(added.text)] if added else text
            width = max_token_length or len(text)
            for start in range(0, len(ordinary), width):
                part = ordinary[start : start + width]
                part_ids = encode(part)
                ids += (
                    part_ids if vocabulary.to_bytes(part_ids) == part.encode() else self.scripted.encode(part)
                )
            if not added:
                break
            ids.append(vocabulary.ids[added.text])
            text = text[len(ordinary) + len(added.text) :]
        return ids if ids and ids[-1] in self.scripted.stop_ids else [*ids, self.scripted.stop_ids[0]]

    def suffix_ids(self, switches: Json) -> list[int]:
        """The ids that the template adds after the user's message."""
        word_id, word = next(iter(self.scripted.control_words.script_words.items()))
        request = self.template.request_before({}, switches)
        request["messages"] = [{"role": "user", "content": f"Say {word}"}]
        ids = script_encoder(self.scripted.model)(self.template.render(request) or "")
        if word_id not in ids or smallest_span(len(ids) - ids.index(word_id)) > MAX_TURN_TOKENS:
            raise Unsupported(
                f"the chat template drops the user's message, or adds {MAX_TURN_TOKENS}+ tokens after it"
            )
        return ids[ids.index(word_id) + 1 :]


def _values_that_read_alike(value: Any) -> list[Any]:
    """For a string, the value that it spells. For any other value, its spellings as a string."""
    if not isinstance(value, str):
        return [json.dumps(value, ensure_ascii=False), str(value)]
    with contextlib.suppress(ValueError):
        return [parsed for parsed in [json.loads(value)] if not isinstance(parsed, str)]
    return []
