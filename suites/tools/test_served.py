"""The prompt that reaches the model when a conversation with tools is sent to a server."""

import json
from functools import partial
from typing import Any

from llm_conformance.adapters.errors import Lacks, Raised
from llm_conformance.adapters.http_protocols import wire_body
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.model import Model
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
from llm_conformance.suites.shared.server.dropped import DEVELOPER_CLAIM, check_developer_message_is_kept
from llm_conformance.suites.shared.server.echo import (
    CANNOT_ECHO,
    UNREADABLE_ECHO,
)
from llm_conformance.suites.shared.server.endpoints import (
    is_crash_or_hang,
    offered_chat_protocols,
    protocol_operation,
    require_scripted_model,
)
from llm_conformance.suites.shared.server.opening import search_step
from llm_conformance.suites.shared.server.responses import (
    echoed_prompt,
    is_longer_or_refused,
    prompt_tokens_unless_refused,
)
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.template import TWO_TURN_CHAT
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.conversations import random_conversations, tool_call
from llm_conformance.suites.tools.driver import open_server_with_parser
from llm_conformance.suites.tools.messages import PLAIN_DESCRIPTION, Json
from llm_conformance.suites.tools.prompt_lengths import PromptLengths
from llm_conformance.suites.tools.prompts import check_simplest_first, simplest_first_claims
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


CLAIMS = (
    simplest_first_claims("prompt's length")
    | DEVELOPER_CLAIM
    | {
        "prompt's ids": "conversation",
        "other tool type": "name",
    }
)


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
        probe.operation.given(lambda _: with_other).then(prompt_tokens_unless_refused),
        probe.operation.given(lambda _: body).then(outputs.prompt_tokens),
        Given(["apply_patch"]),
        relation=is_longer_or_refused,
        explain=request_explainer(
            lambda _: "A tool must reach the model, or the request must get a 4xx.",
            lambda f: f"The server accepts a tool of the type {kind}, but leaves it out of the prompt.",
        ),
    )


def _check_protocol(
    probe: "_PromptProbe", server: Loaded, files: Loaded, template: ToolTemplate, check: Check
) -> None:
    # The protocols share one renderer, so only the first gets the whole search.
    step = search_step(server) * (1 if probe.protocol == "chat" else 3)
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
        check_developer_message_is_kept(check, server, probe.protocol)
        return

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
        valid_outputs=lambda f: f.expected["lengths"],
        explain=request_explainer(describe_where, probe.describe_wrong_length),
    )

    if not is_covered(CONVERSATION_WITHOUT_CALLS | {"description": PLAIN_DESCRIPTION}):
        check_developer_message_is_kept(check, server, probe.protocol)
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
        valid_outputs=lambda f: list(map(probe.echoed_text, f.expected)),
        kind=lambda _: "differs",
        excuse=excuse,
        explain=lambda f: default_failure_summary(f) if f.raised else probe.describe_difference(f.input),
    )


class _PromptProbe(PromptLengths):
    """Also observes a server's prompt exactly, through an echo."""

    def __init__(self, server: Loaded, echo_server: Loaded, template: ToolTemplate, protocol: str) -> None:
        super().__init__(server, template, protocol)
        self._echo_model = echo_server.served
        self._control_words = control_words_of(self._echo_model)
        self._differences: dict[str, str] = {}
        self._token_counts: dict[str, int] = {}
        echo_chat = protocol_operation(echo_server, protocol)
        self._count_echoed_tokens = echo_chat.given(self.shortest_body).then(outputs.prompt_tokens)
        echo_words = list(self._control_words.echo_words.values())
        self.echo_prompt = echo_chat.given(self._echo_body).then(echoed_prompt, echo_words=echo_words)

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

    def only_tokenization_differs(self, conversation: Json) -> bool:
        return self.describe_difference(conversation) == ONLY_TOKENIZATION_DIFFERS

    def _echo_span(self, conversation: Json) -> int:
        """Leaves room for the span selector, so that the echo reaches the start of the server's prompt."""
        if (key := json.dumps(conversation)) not in self._token_counts:
            count = self._count_echoed_tokens(conversation)
            self._token_counts[key] = count if isinstance(count, int) else 0
        return smallest_span(min(max(SPANS), self._token_counts[key] + 8))

    def _insert_span_selector(self, request: Conversation, span: int) -> Conversation:
        """Into the first user message. A conversation without one ends with a tool result, which gets it."""
        messages = request["messages"]
        message = next((message for message in messages if message["role"] == "user"), messages[-1])
        message["content"] = f"Say {self._control_words.selector_for(span)} it"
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
