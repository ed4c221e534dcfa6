"""Marks each text of a conversation, so that it can be found in a prompt of any format."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llm_conformance.adapters.values import Conversation
from llm_conformance.suites.tools.dialect import Dialect
from llm_conformance.suites.tools.messages import CHOICES, Form, Json, map_strings

NEAR = 40  # the most characters between a key and its value


class Traced:
    """A text stands on both sides of its mark, so that its own edges stay the edges.

    `wanted` has, for each aspect, the things that must be in the prompt once, each with its pattern.
    """

    def __init__(self, dialect: Dialect, conversation: Json, form: Form) -> None:
        self._marks = 0
        self.wanted: dict[str, dict[str, str]] = {}
        turns = conversation["turns"]
        self._before = ""  # the last mark before the turn at hand
        marked = [
            self._turn(turn, at == len(turns) - 1, at > 0 and "calls" in turns[at - 1])
            for at, turn in enumerate(turns)
        ]
        self.request: Conversation = dialect.request(conversation | {"turns": marked}, form)
        for tool in self.request["tools"]:
            self._tool(tool["function"])

    def _mark(self, text: str) -> tuple[str, str]:
        self._marks += 1
        mark = f"Mark{self._marks}x"
        return f"{text}{mark}{text}", mark

    def _want(self, aspect: str, what: str, pattern: str) -> None:
        wanted = self.wanted.setdefault(aspect, {})
        wanted[f"{what} (number {len(wanted) + 1})" if wanted.get(what, pattern) != pattern else what] = (
            pattern
        )

    def _turn(self, turn: Json, last: bool, after_result: bool) -> Json:
        marked, calls = dict(turn), turn.get("calls", [])
        if not (after_result and self._before):
            marked["user"], self._before = self._mark("")
        for key, counts in (("content", calls), ("reasoning", calls and last)):  # earlier reasoning may go
            if turn.get(key) and counts:
                marked[key], mark = self._mark(turn[key])
                self._want(key, f"the {key} beside a call", mark)
        results = [self._mark(call.get("result", "")) for call in calls]
        if calls and turn.get("content"):
            name = re.escape(calls[0]["name"])
            self._want("content", "the call beside a text", f"{self._before}.*{name}.*{results[0][1]}")
        marked["calls"] = [
            self._call(call, "later calls" if at else "calls", results[0][1]) | {"result": results[at][0]}
            for at, call in enumerate(calls)
        ]
        for call, (text, mark) in zip(calls, results, strict=True):
            self._want("results", f"the result of {call['name']}", mark)
            self._want("results unchanged", f"the result of {call['name']}", re.escape(text))
            self._before = mark
        return marked

    def _call(self, call: Json, aspect: str, result: str) -> Json:
        """Names, keys and numbers cannot be marked. They are looked for between the messages around them."""

        def between(pattern: str) -> str:
            return f"{self._before}.*{pattern}.*{result}"

        def marked(text: str) -> str:
            if not text or text in CHOICES:
                return text
            what, (text, _) = f"the argument {text!r}", self._mark(text)
            # As it is, it may not stand where JSON would.
            self._want(aspect, what, "|".join([*_escaped(text), f'(?<!"){re.escape(text)}']))
            return text

        self._want(aspect, f"the name {call['name']}", between(re.escape(call["name"])))
        arguments = map_strings(call["arguments"], marked)
        for key, value in _members(call["arguments"]):
            spelled = (
                ""
                if isinstance(value, str | list | dict)
                else f".{{0,{NEAR}}}?(?i:{re.escape(json.dumps(value))})"
            )
            # A backslash after it shows JSON within JSON, and an apostrophe Python's spelling of a dict.
            self._want(
                aspect,
                f"the key {key}" + f" with {json.dumps(value)}" * bool(spelled),
                between(rf"{key}(?![\\']){spelled}"),
            )
        return call | {"arguments": arguments}

    def _tool(self, tool: Json) -> None:
        text, mark = self._mark(tool["description"])
        tool["description"] = text
        self._want("tools", f"the description of {tool['name']}", mark)
        self._want(
            "descriptions", f"the description of {tool['name']}", "|".join([*_escaped(text), re.escape(text)])
        )
        for name in [tool["name"], *tool["parameters"]["properties"]]:
            self._want("tools", f"the name {name}", rf"\A.*{re.escape(name)}")
        for key, value in _members(tool["parameters"]["properties"]):
            for name in value if key in ("enum", "required") and isinstance(value, list) else []:
                self._want("descriptions", f"the name {name} within a parameter's schema", rf"\A.*{name}")


def _escaped(text: str) -> list[str]:
    forms = [json.dumps(text, ensure_ascii=only)[1:-1] for only in (False, True)]
    return list(map(re.escape, dict.fromkeys(forms)))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Of every object within a value."""
    if isinstance(value, dict):
        yield from value.items()
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _members(each)
