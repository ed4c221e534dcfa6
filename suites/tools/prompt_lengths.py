"""The number of tokens that a conversation with tools has in a server, and should have."""

from typing import Any

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.values import Body, Conversation
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.api import Failure, Loaded, NotJudged
from llm_conformance.suites.shared.server.echo import NO_EXPECTED_PROMPT, with_added_bos
from llm_conformance.suites.shared.server.endpoints import protocol_operation, shortest_limit
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.messages import PLAIN_DESCRIPTION, Json
from llm_conformance.suites.tools.prompts import valid_prompts
from llm_conformance.suites.tools.tool_template import (
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
    chat_completions_body,
)

NOT_IN_PROTOCOL = NotJudged("not-in-protocol", "the protocol has no form for this conversation")


class PromptLengths:
    def __init__(self, server: Loaded, template: ToolTemplate, protocol: str) -> None:
        self.protocol, self._default_switches = protocol, dict[str, Any]()
        self._template, self._model = template, server.served
        self.operation = protocol_operation(server, protocol)
        self.count_prompt_tokens = self.operation.given(self.shortest_body).then(outputs.prompt_tokens)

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

    def expected_lengths(self, conversation: Json) -> Any:
        """Includes the prompts' texts, which the ledger uses to tell one wrong length from another."""
        if isinstance(rendered := self._valid_prompts(conversation), NotJudged):
            return rendered
        lengths = list(dict.fromkeys(map(len, self._valid_prompt_ids(conversation))))
        return {"lengths": lengths, "prompts": rendered} if lengths else NO_EXPECTED_PROMPT

    def has_valid_length(self, conversation: Json) -> bool:
        return self.count_prompt_tokens(conversation) in map(len, self._valid_prompt_ids(conversation))

    def describe_wrong_length(self, failure: Failure) -> str:
        return (
            f"The server's prompt for a conversation with tools has {failure.actual} tokens, "
            f"but the model's chat template gives {failure.reported_values[0]}."
        )
