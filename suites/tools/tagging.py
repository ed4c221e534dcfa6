"""Puts a unique tag in each text of a conversation, so that it can be found in a prompt of any format."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.values import Conversation
from llm_conformance.suites.tools.messages import (
    ENUM_VALUES,
    Json,
    MessageFormat,
    in_usual_order,
    map_strings,
    strings_in,
    tools_of,
)
from llm_conformance.suites.tools.tool_template import ToolTemplate

TAG_PATTERN = r"Mark\d+x"
MAX_KEY_VALUE_DISTANCE = 40  # in characters


class TaggedConversation:
    """A request in which each text is replaced with text + tag + text, so that it starts and ends as before.

    `patterns` maps an aspect of the conversation, such as "results", to the items that must occur in the
    prompt exactly once. Each item has a description, which findings store, and a regular expression.
    """

    def __init__(self, template: ToolTemplate, conversation: Json, format: MessageFormat) -> None:
        self._tag_count = 0
        self._previous_tag = ""  # the last tag before the current turn
        self.patterns: dict[str, dict[str, str]] = {}
        conversation = in_usual_order(conversation)
        turns = conversation["turns"]
        tagged_turns = [
            self._tag_turn(
                turn,
                is_last=index == len(turns) - 1,
                follows_result=index > 0 and "calls" in turns[index - 1],
            )
            for index, turn in enumerate(turns)
        ]
        self.request: Conversation = template.request(conversation | {"turns": tagged_turns}, format)
        self.request["tools"] = tools_of(conversation)  # the tagged arguments no longer fit their schemas
        for tool in self.request["tools"]:
            self._insert_markers_in_tool(tool["function"])

    def _tag_text(self, text: str) -> tuple[str, str]:
        """Returns the tagged text, and its tag."""
        self._tag_count += 1
        tag = f"Mark{self._tag_count}x"
        return f"{text}{tag}{text}", tag

    def _expect(self, aspect: str, description: str, pattern: str) -> None:
        patterns = self.patterns.setdefault(aspect, {})
        if patterns.get(description, pattern) != pattern:
            description += f" (number {len(patterns) + 1})"
        patterns[description] = pattern

    def _tag_turn(self, turn: Json, is_last: bool, follows_result: bool) -> Json:
        tagged, calls = dict(turn), turn.get("calls", [])
        if not (follows_result and self._previous_tag):
            tagged["user"], self._previous_tag = self._tag_text("")
        for key in ("content", "reasoning") if is_last else ("content",):  # earlier reasoning may be dropped
            if calls and turn.get(key):
                tagged[key], tag = self._tag_text(turn[key])
                self._expect(key, f"the {key} beside a call", tag)
        results = [self._tag_text(call.get("result", "")) for call in calls]
        first_result_tag = results[0][1] if results else ""
        if calls and turn.get("content"):
            name = re.escape(calls[0]["name"])
            self._expect(
                "content", "the call beside a text", f"{self._previous_tag}.*{name}.*{first_result_tag}"
            )
        tagged["calls"] = [
            self._tag_call(call, "later calls" if index else "calls", first_result_tag)
            | {"result": results[index][0]}
            for index, call in enumerate(calls)
        ]
        for call, (text, tag) in zip(calls, results, strict=True):
            self._expect("results", f"the result of {call['name']}", tag)
            self._expect("results unchanged", f"the result of {call['name']}", re.escape(text))
            self._previous_tag = tag
        return tagged

    def _tag_call(self, call: Json, aspect: str, result_tag: str) -> Json:
        """Names, keys and numbers cannot be tagged. They must occur between the tags around the call."""

        def within_call(pattern: str) -> str:
            return f"{self._previous_tag}.*{pattern}.*{result_tag}"

        def tag_argument(text: str) -> str:
            if not text or text in ENUM_VALUES:
                return text
            tagged, _ = self._tag_text(text)
            # The unescaped text is valid only where it does not follow a quote, as it would in JSON.
            pattern = "|".join([*_json_escaped_patterns(tagged), f'(?<!"){re.escape(tagged)}'])
            self._expect(aspect, f"the argument {text!r}", pattern)
            return tagged

        self._expect(aspect, f"the name {call['name']}", within_call(re.escape(call["name"])))
        arguments = map_strings(call["arguments"], tag_argument)
        for key, value in _nested_items(call["arguments"]):
            # A backslash after the key indicates double-encoded JSON, and an apostrophe a Python dict.
            description, pattern = f"the key {key}", rf"{key}(?![\\'])"
            if not isinstance(value, str | list | dict):
                description += f" with {json.dumps(value)}"
                spellings = "|".join(map(re.escape, dict.fromkeys([json.dumps(value), str(value)])))
                pattern += f".{{0,{MAX_KEY_VALUE_DISTANCE}}}?(?i:{spellings})"
            self._expect(aspect, description, within_call(pattern))
        return call | {"arguments": arguments}

    def _insert_markers_in_tool(self, tool: Json) -> None:
        text, tag = self._tag_text(tool["description"])
        tool["description"] = text
        description = f"the description of {tool['name']}"
        self._expect("tools", description, tag)
        self._expect("descriptions", description, "|".join([*_json_escaped_patterns(text), re.escape(text)]))
        for name in [tool["name"], *tool["parameters"]["properties"]]:
            self._expect("tools", f"the name {name}", rf"\A.*{re.escape(name)}")
        for key, value in _nested_items(tool["parameters"]["properties"]):
            if key in ("enum", "required") and isinstance(value, list):
                for name in filter(str.isidentifier, strings_in(value)):
                    self._expect(
                        "descriptions", f"the name {name} within a parameter's schema", rf"\A.*{name}"
                    )


def _json_escaped_patterns(text: str) -> list[str]:
    escaped = [json.dumps(text, ensure_ascii=ensure_ascii)[1:-1] for ensure_ascii in (False, True)]
    return list(map(re.escape, dict.fromkeys(escaped)))


def _nested_items(value: Any) -> Iterator[tuple[str, Any]]:
    """The (key, value) pairs of every object in a JSON value."""
    if isinstance(value, dict):
        yield from value.items()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _nested_items(item)
