"""The prompt that reaches the model when a conversation with tools is sent to a server."""

import json
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Lacks, Raised
from llm_conformance.adapters.http_protocols import PROTOCOLS, wire_body
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.fixtures.scripted.control_words import SPANS, control_words_of, smallest_span
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.api import (
    Check,
    Failure,
    Given,
    Loaded,
    NotJudged,
    Runtime,
    Subset,
    default_failure_summary,
    rule,
)
from llm_conformance.suites.shared.prompts import describe_prompt_difference, with_longest_common_prefix
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server.echo import (
    CANNOT_ECHO,
    NO_EXPECTED_PROMPT,
    UNREADABLE_ECHO,
    with_added_bos,
)
from llm_conformance.suites.shared.server.endpoints import (
    is_crash_or_hang,
    offered_chat_protocols,
    protocol_operation,
    require_scripted_model,
    shortest_limit,
)
from llm_conformance.suites.shared.server.opening import search_step
from llm_conformance.suites.shared.server.responses import echoed_prompt
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.template import TWO_TURN_CHAT
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.conversations import random_conversations, tool_call
from llm_conformance.suites.tools.driver import open_server_with_parser
from llm_conformance.suites.tools.messages import PLAIN_DESCRIPTION, Json
from llm_conformance.suites.tools.prompts import check_simplest_first, simplest_first_claims, valid_prompts
from llm_conformance.suites.tools.tool_template import (
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
    chat_completions_body,
    require_tool_template,
)

CONVERSATIONS_TO_ECHO: list[Json] = [
    {"turns": [{"calls": [call]}], "description": PLAIN_DESCRIPTION, **more}
    for call, more in [
        (tool_call(word='é "a"', count=1) | {"result": '{"n": 1}'}, {}),
        (tool_call(), {"after": [{"role": "user", "content": "Sequel"}]}),
    ]
]
MAX_ECHO_TOKENS = 384
ONLY_TOKENIZATION_DIFFERS = "The prompt has the right text, but is tokenized differently."
WRONG_LENGTH = NotJudged(
    "other-length", "the prompt has the wrong number of tokens, which is reported separately"
)


CLAIMS = simplest_first_claims("prompt's length") | {
    "prompt's ids": "conversation",
    "other tool type": "name",
}
NOT_IN_PROTOCOL = NotJudged("not-in-protocol", "the protocol has no form for this conversation")


@rule("tools.prompt", CLAIMS, opens=Server)
def test_served(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Through a server, `prompt_tokens` is that prompt's length, and the model receives that prompt's ids."""
    if not runtime.provides(Server):
        return
    template = require_tool_template(files, model)
    # A server without a tool parser rejects requests with tools.
    # A prompt's length tests the tokenizer too, so it needs the model's own vocabulary.
    server, small = (open_server_with_parser(runtime, files, template, small) for small in (False, True))
    for protocol in offered_chat_protocols(small, check):
        with check.part():
            _check_protocol(_PromptProbe(server, small, template, protocol), server, files, template, check)


def _check_other_tool_type(probe: "_PromptProbe", check: Check) -> None:
    """Codex sends tools of the type `custom`, whose input is free text."""
    tools: dict[str, Json] = {
        "chat": {"type": "custom", "custom": {"name": "apply_patch", "description": "Edits files"}},
        "responses": {"type": "custom", "name": "apply_patch", "description": "Edits files"},
        "messages": {"type": "bash_20250124", "name": "bash"},
    }
    body = probe.shortest_body(CONVERSATION_WITHOUT_CALLS | {"description": PLAIN_DESCRIPTION})
    functions = wire_body(body | {"protocol": probe.protocol})["tools"]
    with_other = body | {"native": {"tools": [*functions, tools[probe.protocol]]}, "may_refuse": True}
    kind = tools[probe.protocol]["type"]
    check.that(
        "other tool type",
        probe.operation.given(lambda _: with_other).then(outputs.prompt_tokens_unless_refused),
        probe.operation.given(lambda _: body).then(outputs.prompt_tokens),
        Given(["apply_patch"]),
        relation=outputs.is_longer_or_refused,
        explain=request_explainer(
            lambda _: "A tool must reach the model, or the request must get a 4xx.",
            lambda f: f"The server accepts a tool of the type {kind}, but leaves it out of the prompt.",
        ),
    )


def _check_protocol(
    probe: "_PromptProbe", server: Loaded, files: Loaded, template: ToolTemplate, check: Check
) -> None:
    # The protocols share one renderer, so only the first gets the whole search.
    step = search_step(server, check.effort) * (1 if probe.protocol == "chat" else 3)
    probe.adopt_servers_defaults()
    count = probe.count_prompt_tokens(CONVERSATION_WITHOUT_CALLS)
    if isinstance(count, Raised):
        endpoint = require_scripted_model(server, files)
        without_tools = server.operation(Server.chat)({"messages": TWO_TURN_CHAT[:1], "max_tokens": 1})
        is_rejected = isinstance(without_tools, Raised) and not is_crash_or_hang(without_tools)
        if endpoint and endpoint.content_prefix_ids and is_rejected:
            raise Lacks("unformatted-answers")
    if isinstance(count, int) and probe.server_uses_another_template():
        check.blocked_by("serve.prompt", "the server's prompt differs from the template's even without tools")
        return

    def describe_length(failure: Failure) -> str:
        return (
            f"The server's prompt for a conversation with tools has {failure.actual} tokens, "
            f"but the model's chat template gives {failure.reported_values[0]}."
        )

    def describe_where(failure: Failure) -> str:
        return "The request had tools." if failure.raised else probe.describe_difference(failure.input)

    def excuse(failure: Failure) -> NotJudged | None:
        if is_crash_or_hang(failure.actual):
            return None
        if not isinstance(failure.actual, list):  # the server's parser may withhold the echo
            return UNREADABLE_ECHO
        return None if probe.has_valid_length(failure.input) else WRONG_LENGTH

    is_covered = check_simplest_first(
        check,
        "prompt's length",
        template,
        probe.count_prompt_tokens,
        probe.expected_lengths,
        can_continue=probe.only_tokenization_differs,
        step=2 * step,
        relation=outputs.is_valid_length,
        show=lambda f: (f.expected["lengths"][0], f.actual),
        explain=request_explainer(describe_where, describe_length),
    )

    if isinstance(count, int) and template.reads_tools_variable:
        _check_other_tool_type(probe, check)

    def can_echo(conversation: Json) -> bool:
        return (
            is_covered(conversation) and probe.has_valid_length(conversation) and probe.can_echo(conversation)
        )

    check.that(
        "prompt's ids",
        probe.echo_prompt,
        probe.expected_echoes,
        Given(list(filter(is_covered, check.effort.pick([], *[CONVERSATIONS_TO_ECHO] * 2)))),
        Subset(random_conversations(template), can_echo, start=1, step=15 * step),
        relation=one_of,
        allows=probe.is_same_text_in_small_vocabulary,
        show=lambda f: (
            probe.echoed_text(with_longest_common_prefix(f.expected, f.actual)),
            probe.echoed_text(f.actual),
        ),
        kind=lambda _: "differs",
        excuse=excuse,
        explain=lambda f: default_failure_summary(f) if f.raised else probe.describe_difference(f.input),
    )


class _PromptProbe:
    """Observes a server's prompt in two ways: cheaply through prompt_tokens, and exactly through an echo."""

    def __init__(self, server: Loaded, echo_server: Loaded, template: ToolTemplate, protocol: str) -> None:
        self.protocol, self._default_switches = protocol, dict[str, Any]()
        self._template, self._model, self._echo_model = template, server.served, echo_server.served
        self._control_words = control_words_of(self._echo_model)
        self._differences: dict[str, str] = {}
        self._token_counts: dict[str, int] = {}
        self.operation, echo_chat = (protocol_operation(each, protocol) for each in (server, echo_server))
        self._count_echoed_tokens = echo_chat.given(self.shortest_body).then(outputs.prompt_tokens)
        self.count_prompt_tokens = self.operation.given(self.shortest_body).then(outputs.prompt_tokens)
        echo_words = list(self._control_words.echo_words.values())
        self.echo_prompt = echo_chat.given(self._echo_body).then(echoed_prompt, echo_words=echo_words)

    def _request(self, conversation: Json) -> Conversation:
        return self._template.request(conversation, self._template.openai_format)

    def shortest_body(self, conversation: Json) -> Body:
        return chat_completions_body(self._request(conversation), max_tokens=shortest_limit(self.protocol))

    def _valid_prompts(self, conversation: Json, edit_request: Any = None) -> Any:
        can_express = PROTOCOLS[self.protocol].can_express(self.shortest_body(conversation))
        if not can_express or (conversation.get("switches") and self.protocol != "chat"):
            return NOT_IN_PROTOCOL
        conversation = conversation | self._default_switches
        return valid_prompts(self._template, conversation, True, edit_request, self.protocol)

    def adopt_servers_defaults(self) -> None:
        """Only chat completions can set switches. Otherwise the server decides whether the model thinks."""
        simplest = CONVERSATION_WITHOUT_CALLS | {"description": PLAIN_DESCRIPTION}
        default = self._template.switch_defaults.get("enable_thinking")
        if self.protocol != "chat" and default is not None and not self.has_valid_length(simplest):
            self._default_switches = {"switches": {"enable_thinking": not default}}
            if not self.has_valid_length(simplest):
                self._default_switches = {}

    def _valid_prompt_ids(
        self, conversation: Json, edit_request: Any = None, model: Model | None = None
    ) -> list[list[int]]:
        model = model or self._model
        rendered = self._valid_prompts(conversation, edit_request)
        if isinstance(rendered, NotJudged):
            return []
        encoded = [oracle_of(model).encode(text, parse=True) for text in rendered]
        return with_added_bos(model, [ids for ids in encoded if ids])

    def server_uses_another_template(self) -> bool:
        """Whether even a chat without tools is wrong, and by more than its tokenization."""
        return not (
            self.has_valid_length(CONVERSATION_WITHOUT_CALLS)
            or self._has_valid_length_without_tools()
            or self.only_tokenization_differs(CONVERSATION_WITHOUT_CALLS)
        )

    def _has_valid_length_without_tools(self) -> bool:
        body = self.shortest_body(CONVERSATION_WITHOUT_CALLS)
        del body["tools"]
        valid = self._valid_prompt_ids(CONVERSATION_WITHOUT_CALLS, lambda request: request | {"tools": []})
        return not valid or self.operation.then(outputs.prompt_tokens)(body) in map(len, valid)

    def expected_lengths(self, conversation: Json) -> Any:
        """Includes the prompts' texts, which the ledger uses to tell one wrong length from another."""
        if isinstance(rendered := self._valid_prompts(conversation), NotJudged):
            return rendered
        lengths = list(dict.fromkeys(map(len, self._valid_prompt_ids(conversation))))
        return {"lengths": lengths, "prompts": rendered} if lengths else NO_EXPECTED_PROMPT

    def has_valid_length(self, conversation: Json) -> bool:
        return self.count_prompt_tokens(conversation) in map(len, self._valid_prompt_ids(conversation))

    def only_tokenization_differs(self, conversation: Json) -> bool:
        return self.describe_difference(conversation) == ONLY_TOKENIZATION_DIFFERS

    def _echo_span(self, conversation: Json) -> int:
        """Leaves room for the span selector, so that the echo reaches the start of the server's prompt."""
        if (key := json.dumps(conversation)) not in self._token_counts:
            count = self._count_echoed_tokens(conversation)
            self._token_counts[key] = count if isinstance(count, int) else 0
        return smallest_span(min(max(SPANS), self._token_counts[key] + 8))

    def _insert_span_selector(self, request: Conversation, span: int) -> Conversation:
        user_message = next(message for message in request["messages"] if message["role"] == "user")
        user_message["content"] = f"Say {self._control_words.selector_for(span)} it"
        return request

    def _echo_body(self, conversation: Json) -> Body:
        span = self._echo_span(conversation)
        request = self._insert_span_selector(self._request(conversation), span)
        return chat_completions_body(request, max_tokens=2 * span)

    def expected_echoes(self, conversation: Json, max_span: int = MAX_ECHO_TOKENS) -> Any:
        span = self._echo_span(conversation)
        valid = self._valid_prompt_ids(
            conversation, partial(self._insert_span_selector, span=span), self._echo_model
        )
        return (
            valid
            if valid and span <= max_span and all(map(self._control_words.can_echo, valid))
            else CANNOT_ECHO
        )

    def can_echo(self, conversation: Json) -> bool:
        return not isinstance(self.expected_echoes(conversation), NotJudged)

    def echoed_text(self, ids: list[int]) -> str:
        return vocabulary_of(self._echo_model).to_bytes(ids).decode(errors="replace")

    def is_same_text_in_small_vocabulary(self, _: Json, actual: Any, expected: list[list[int]]) -> bool:
        """Tokenization is judged in the model's own vocabulary only."""
        is_small = self._echo_model is not self._model
        return (
            is_small
            and isinstance(actual, list)
            and self.echoed_text(actual) in map(self.echoed_text, expected)
        )

    def describe_difference(self, conversation: Json) -> str:
        """Where the echoed prompt first differs from the expected one. Empty if it cannot be echoed."""
        if (key := json.dumps(conversation)) not in self._differences:  # an echo takes seconds
            self._differences[key] = self._echo_and_compare(conversation)
        return self._differences[key]

    def _echo_and_compare(self, conversation: Json) -> str:
        valid = self.expected_echoes(conversation, max(SPANS) - 1)
        if isinstance(valid, NotJudged) or not isinstance(echoed := self.echo_prompt(conversation), list):
            return ""
        *expected, actual = map(self.echoed_text, [*valid, echoed])
        return (
            ONLY_TOKENIZATION_DIFFERS if actual in expected else describe_prompt_difference(expected, actual)
        )
