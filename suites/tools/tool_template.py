"""Finds out how a chat template handles tools and reasoning, purely by rendering it.

A switch is a boolean template variable that changes the prompt, such as `enable_thinking`.
"""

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
from llm_conformance.suites.shared.prompts import MESSAGE_REASONING_FIELD_NAMES
from llm_conformance.suites.shared.template import TEMPLATE_RENDER_TIMEOUT_SECONDS, hung_or_crashed
from llm_conformance.suites.tools.messages import (
    SIMPLE_CALL,
    Json,
    MessageFormat,
    assistant_message,
    build_messages,
    tools_for,
    tools_of,
)

MAX_SWITCHES = 4
NON_SWITCH_VARIABLES = (
    *("messages", "tools", "documents", "add_generation_prompt"),
    *("chat", "place", "tokens", "prompt", "parts", "template", "marks"),  # parameters of our own renderer
)
CONVERSATION_WITHOUT_CALLS: Json = {"turns": []}
CONVERSATION_WITH_ONE_CALL: Json = {"turns": [{"calls": [SIMPLE_CALL]}]}
CALL_TURN: Json = {"calls": [SIMPLE_CALL]}
REASONING_TURN: Json = {"reasoning": "Thought"}
REASONING_AND_CALL_TURN: Json = {"reasoning": "Thought", "calls": [SIMPLE_CALL]}


class ToolTemplate:
    """The chat template that a model uses for requests with tools."""

    def __init__(self, files: ModelFiles) -> None:
        if not files.model.tool_templates:
            raise Unsupported("the model has no chat template")
        self.files, self.source = files, files.model.tool_template
        self.location = next(iter(files.model.tool_templates))  # the file and key that hold it
        self._hangs = False
        self._pipelines: dict[bool, Pipeline] = {}
        self._rendered: dict[str, str | None] = {}

    def render_pipeline(self, add_generation_prompt: bool = True) -> Pipeline:
        if add_generation_prompt not in self._pipelines:
            chat = self.files.template_renderer(self.location, add_generation_prompt)
            operation = self.files.operation(Files.conversation).within(TEMPLATE_RENDER_TIMEOUT_SECONDS)
            self._pipelines[add_generation_prompt] = operation.using(
                chat=chat.function, **chat.steps[-1].options
            )
        return self._pipelines[add_generation_prompt]

    def render(self, request: Conversation, add_generation_prompt: bool = True) -> str | None:
        """None if the template fails on the request or rejects it."""
        if (key := repr([request, add_generation_prompt])) not in self._rendered and not self._hangs:
            outcome = self.render_pipeline(add_generation_prompt)(request)
            self._hangs = hung_or_crashed(outcome)
            self._rendered[key] = outcome if isinstance(outcome, str) else None
        return self._rendered.get(key)

    def drops_a_message(self, conversation: Json, format: MessageFormat) -> bool:
        """Whether the template leaves out a system, developer or user message, or rejects them all."""
        request = self.request(conversation, format)
        tags: list[str] = []
        for message in request["messages"]:
            if message["role"] not in ("assistant", "tool"):
                tags.append(f"Mark{len(tags)}x")
                message["content"] = tags[-1]
        return not all(map((self.render(request) or "").__contains__, tags))

    def render_with_turn(self, request: Conversation, turn: Json, format: MessageFormat) -> str | None:
        """Renders the request followed by an assistant turn, without a generation prompt."""
        messages = [*request["messages"], assistant_message(turn, format)]
        return self.render({**request, "messages": messages}, add_generation_prompt=False)

    def request(self, conversation: Json, format: MessageFormat | None = None) -> Conversation:
        """Sets every switch explicitly, because runtimes have their own defaults."""
        chosen = conversation.get("switches", {})
        switches = {name: chosen.get(name, default) for name, default in self.switch_defaults.items()}
        return _build_request(conversation, format or self.message_format, switches)

    def require_tool_support(self) -> None:
        if not (self.reads_tools_variable or "tool_calls" in self.source):
            raise Unsupported("the chat template does not support tools")
        request = _build_request(CONVERSATION_WITHOUT_CALLS, MessageFormat(), {})
        if self.render(request) is None and not self.files.template_renders:
            raise Unsupported("the chat template does not render; see chat.prefix")

    @property
    def reads_tools_variable(self) -> bool:
        return "tools" in self._variables_read_by_template

    @cached_property
    def _variables_read_by_template(self) -> list[str]:
        names = self.files.operation(Files.variables).within(TEMPLATE_RENDER_TIMEOUT_SECONDS)(self.source)
        return names if isinstance(names, list) else []

    @cached_property
    def _format_that_renders_calls(self) -> MessageFormat | None:
        probe = {"turns": [{"calls": [{"name": "look_up", "arguments": {"word": "Argument"}}]}]}
        for id_includes_name, as_string, empty_content in product([False, True], [False, True], ["", None]):
            format = MessageFormat(as_string, empty_content, call_id_includes_name=id_includes_name)
            rendered = (self.render(_build_request(probe, format, {})) or "").rpartition("Question")[2]
            is_python_dict = "'word'" in rendered
            if "Argument" in rendered and "look_up" in rendered and not is_python_dict:
                return format
        return None

    @property
    def renders_calls(self) -> bool:
        return self._format_that_renders_calls is not None

    @cached_property
    def message_format(self) -> MessageFormat:
        """The format that the template expects."""
        without_reasoning = self._format_that_renders_calls or MessageFormat()
        for key, turn in product(MESSAGE_REASONING_FIELD_NAMES, (REASONING_AND_CALL_TURN, REASONING_TURN)):
            format = replace(without_reasoning, reasoning_keys=(key,))
            request = _build_request(CONVERSATION_WITHOUT_CALLS, format, {})
            if "Thought" in (self.render_with_turn(request, turn, format) or ""):
                return format
        return without_reasoning

    @property
    def openai_format(self) -> MessageFormat:
        """The protocol defines no key for reasoning. Servers read one of two, so both are sent."""
        return MessageFormat(
            arguments_as_string=True,
            empty_content=None,
            reasoning_keys=("reasoning_content", "reasoning") if self.message_format.reasoning_keys else (),
            call_id_includes_name=self.message_format.call_id_includes_name,
        )

    @cached_property
    def switch_defaults(self) -> dict[str, bool]:
        """Each switch, with the value that it effectively has when it is not set."""
        probes: list[Json] = [
            CONVERSATION_WITHOUT_CALLS,
            {"turns": [REASONING_AND_CALL_TURN, REASONING_TURN]},
        ]

        def render_probes(switches: dict[str, bool]) -> list[str | None]:
            return [self.render(_build_request(probe, self.message_format, switches)) for probe in probes]

        defaults, unset = {}, render_probes({})
        for name in self._variables_read_by_template:
            if name in NON_SWITCH_VARIABLES or name.endswith("_token"):
                continue
            on, off = render_probes({name: True}), render_probes({name: False})
            is_printed = str(on).count("True") > str(unset).count("True")
            if on != off and on[0] and off[0] and not is_printed:
                defaults[name] = on == unset
        return dict(list(defaults.items())[:MAX_SWITCHES])

    @property
    def switch_settings(self) -> list[dict[str, bool]]:
        """The defaults, and then each switch flipped on its own."""
        return [{}, *({name: not default} for name, default in self.switch_defaults.items())]

    def request_before(self, turn: Json, switches: dict[str, bool]) -> Conversation:
        """A request to which this assistant turn could be the response."""
        request = self.request({"turns": [], "switches": switches})
        return request | {"tools": tools_for(turn.get("calls", []))}

    def render_turn(self, turn: Json, switches: dict[str, bool]) -> str | None:
        """The text that the model must generate for a turn: what the turn adds to the rendered prompt."""
        request = self.request_before(turn, switches)
        prompt, with_turn = self.render(request), self.render_with_turn(request, turn, self.message_format)
        return with_turn[len(prompt) :] if prompt and with_turn and with_turn.startswith(prompt) else None

    @cached_property
    def special_texts(self) -> tuple[str, ...]:
        """What means something in the call format: its punctuation, its markers, and their beginnings."""
        rendered = " ".join(self.render_turn(CALL_TURN, switches) or "" for switches in self.switch_settings)
        punctuation = sorted(set(re.findall(r"[^\w\s]", rendered)))
        return (*punctuation, *self.partial_markers, *self.markers[:4])

    @property
    def partial_markers(self) -> list[str]:
        """Texts that start like one of the markers, but are not complete."""
        long_markers = [marker for marker in self.markers if len(marker) > 6]
        return list(dict.fromkeys(marker[:end] for marker in long_markers for end in (5, -1)))

    @cached_property
    def markers(self) -> list[str]:
        """The markers in an assistant turn, such as <tool_call>. Those specific to a call come first."""

        def markers_in(turn: Json) -> list[str]:
            text = " ".join(self.render_turn(turn, switches) or "" for switches in self.switch_settings)
            return re.findall(r"<[^<>\s=]+[>=]|\[/?[A-Z_]+\]", text)

        in_every_turn = markers_in({})
        call_markers = [marker for marker in markers_in(CALL_TURN) if marker not in in_every_turn]
        other_markers = [*markers_in(REASONING_AND_CALL_TURN), *markers_in(REASONING_TURN)]
        return list(dict.fromkeys(call_markers + other_markers))


def _build_request(conversation: Json, format: MessageFormat, switches: dict[str, bool]) -> Conversation:
    tools = tools_of(conversation)
    return {"messages": build_messages(conversation, format), "tools": tools, "switches": switches}


cached_tool_template = functools.lru_cache(maxsize=2)(ToolTemplate)


@functools.lru_cache(maxsize=1)
def _cached_model_files(files: Loaded, model: Model) -> ModelFiles:
    return ModelFiles(files, model)


def require_tool_template(files: Loaded, model: Model) -> ToolTemplate:
    """Raises Unsupported unless the model's template renders tool calls."""
    template = cached_tool_template(_cached_model_files(files, model))
    template.require_tool_support()
    if not template.renders_calls:
        raise Unsupported(
            "the chat template does not render tool calls; run with --runtime files for details"
        )
    return template


def chat_completions_body(request: Conversation, **fields: Any) -> Json:
    body: Json = {"messages": request["messages"], "tools": request["tools"], "temperature": 0}
    if request["switches"]:
        body["chat_template_kwargs"] = request["switches"]
    return body | fields
