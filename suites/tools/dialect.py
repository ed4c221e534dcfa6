"""What a chat template does with tools and thinking. All of it is learned by rendering."""

import functools
import re
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.roles import Files
from llm_conformance.adapters.values import Conversation
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Loaded, Pipeline
from llm_conformance.suites.shared.files.model_files import ModelFiles
from llm_conformance.suites.shared.prompts import REASONING_KEYS
from llm_conformance.suites.shared.template import RENDER_SECONDS, is_endless
from llm_conformance.suites.tools.messages import (
    PLAIN_CALL,
    Form,
    Json,
    answer_of,
    calls_in,
    messages_of,
    tools_for,
)

MOST_SWITCHES = 4
NO_SWITCHES = (
    "messages",
    "tools",
    "add_generation_prompt",
    "place",
    "tokens",
    "prompt",
    "parts",
    "template",
    "marks",
)
ONE_CALL: Json = {"turns": [{"calls": [PLAIN_CALL]}]}
THOUGHT: Json = {"reasoning": "Thought", "calls": [PLAIN_CALL]}


class Dialect:
    def __init__(self, files: ModelFiles) -> None:
        if not files.model.tool_templates:
            raise Unsupported("the model has no chat template")
        self.files, self.source = files, files.model.tool_template
        self.place = next(iter(files.model.tool_templates))
        self._endless = False

    def rendering(self, prompt: bool = True) -> Pipeline:
        """From a request to its text."""
        chat = self.files.chat_at(self.place, prompt)
        operation = self.files.operation(Files.conversation)
        return operation.using(chat=chat.function, **chat.steps[-1].options).within(RENDER_SECONDS)

    def render(self, request: Conversation, prompt: bool = True) -> str | None:
        """None if the template fails or refuses."""
        outcome = None if self._endless else self.rendering(prompt)(request)
        self._endless |= is_endless(outcome)
        return outcome if isinstance(outcome, str) else None

    def request(self, conversation: Json, form: Form | None = None) -> Conversation:
        """It names every switch, since runtimes have defaults of their own."""
        chosen = conversation.get("switches", {})
        switches = {name: chosen.get(name, usual) for name, usual in self.switches.items()}
        return _request(conversation, form or self.form, switches)

    def require_tools(self) -> None:
        if not (self.lists_tools or "tool_calls" in self.source):
            raise Unsupported("the chat template has no place for tools")
        if self.render(_request({"turns": []}, Form(), {})) is None and not self.files.renders:
            raise Unsupported("the chat template does not render; see chat.prefix")

    @property
    def lists_tools(self) -> bool:
        return "tools" in self._variables

    @cached_property
    def _variables(self) -> list[str]:
        names = self.files.operation(Files.variables).within(RENDER_SECONDS)(self.source)
        return names if isinstance(names, list) else []

    @cached_property
    def _calling(self) -> Form | None:
        """The first in which a call reaches the prompt."""
        probe = {"turns": [{"calls": [{"name": "look_up", "arguments": {"word": "Argument"}}]}]}
        for named_ids, text_arguments, no_content in product([False, True], [False, True], ["", None]):
            form = Form(text_arguments, no_content, named_ids=named_ids)
            after = (self.render(_request(probe, form, {})) or "").rpartition("Question")[2]
            if "Argument" in after and "look_up" in after and "'word'" not in after:
                return form
        return None

    @property
    def spells_calls(self) -> bool:
        return self._calling is not None

    @cached_property
    def form(self) -> Form:
        """The one that the template takes."""
        forms = [replace(self._calling or Form(), reasoning=(key,)) for key in REASONING_KEYS]
        for form, turn in product(forms, (THOUGHT, {"reasoning": "Thought"})):
            if "Thought" in (
                self.render(answered(_request({"turns": []}, form, {}), turn, form), False) or ""
            ):
                return form
        return self._calling or Form()

    @property
    def wire_form(self) -> Form:
        """The OpenAI protocol's. It has no key for reasoning, and servers read one of two."""
        keys = ("reasoning_content", "reasoning")
        return Form(True, None, keys if self.form.reasoning else (), self.form.named_ids)

    @cached_property
    def switches(self) -> dict[str, bool]:
        """The variables that make one prompt when true and another when false, with their usual values."""
        probes: list[Json] = [{"turns": []}, {"turns": [THOUGHT, {"reasoning": "Thought"}]}]

        def prompts(switches: dict[str, bool]) -> list[str | None]:
            return [self.render(_request(each, self.form, switches)) for each in probes]

        found, unset = {}, prompts({})
        for name in self._variables:
            if name in NO_SWITCHES or name in ("chat", "documents") or name.endswith("_token"):
                continue
            on, off = prompts({name: True}), prompts({name: False})
            printed = str(on).count("True") > str(unset).count("True")
            if on != off and on[0] and off[0] and not printed:
                found[name] = on == unset
        return dict(list(found.items())[:MOST_SWITCHES])

    @property
    def settings(self) -> list[dict[str, bool]]:
        """The usual one, and each switch turned by itself."""
        return [{}, *({name: not usual} for name, usual in self.switches.items())]

    def asking(self, turn: Json, switches: dict[str, bool], form: Form | None = None) -> Conversation:
        """The request to which this turn is an answer."""
        request = self.request({"turns": [], "switches": switches}, form)
        return request | {"tools": tools_for(turn.get("calls", []))}

    def spell(self, turn: Json, switches: dict[str, bool]) -> str | None:
        """What the model must say for this turn: how the rendering with it goes on from the prompt."""
        asking = self.asking(turn, switches)
        prompt, whole = self.render(asking), self.render(answered(asking, turn, self.form), False)
        return whole[len(prompt) :] if prompt and whole and whole.startswith(prompt) else None

    @cached_property
    def markers(self) -> list[str]:
        """Those of an answer's format: first a call's own, in their order."""

        def found(turn: Json) -> list[str]:
            texts = " ".join(self.spell(turn, each) or "" for each in self.settings)
            return re.findall(r"<[^<>\s=]+[>=]|\[/?[A-Z_]+\]", texts)

        plain = found({})
        own = [each for each in found({"calls": [PLAIN_CALL]}) if each not in plain]
        return list(dict.fromkeys([*own, *found(THOUGHT), *found({"reasoning": "Thought"})]))


def _request(conversation: Json, form: Form, switches: dict[str, bool]) -> Conversation:
    tools = tools_for(calls_in(conversation))
    return {"messages": messages_of(conversation, form), "tools": tools, "switches": switches}


def answered(request: Conversation, turn: Json, form: Form) -> Conversation:
    return {**request, "messages": [*request["messages"], answer_of(turn, form)]}


dialect_in = functools.lru_cache(maxsize=2)(Dialect)


@functools.lru_cache(maxsize=1)
def _files_of(files: Loaded, model: Model) -> ModelFiles:
    return ModelFiles(files, model)


def dialect_of(files: Loaded, model: Model) -> Dialect:
    """Raises Unsupported unless the template spells calls."""
    dialect = dialect_in(_files_of(files, model))
    dialect.require_tools()
    if not dialect.spells_calls:
        raise Unsupported("the chat template writes no tool calls; see the files runtime")
    return dialect


def body_of(request: Conversation, **more: Any) -> Json:
    """For /v1/chat/completions."""
    switches = {"chat_template_kwargs": request["switches"]} if request["switches"] else {}
    return {"messages": request["messages"], "tools": request["tools"], "temperature": 0} | switches | more
