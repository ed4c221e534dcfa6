"""Makes a server's scripted model generate an assistant turn, and detects if the server constrained it."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body, Reply
from llm_conformance.fixtures.scripted.control_words import DEFAULT_SPAN
from llm_conformance.harness.api import Failure, Loaded, NotJudged, Pipeline, Runtime
from llm_conformance.suites.shared.server.endpoints import (
    is_crash_or_hang,
    protocol_operation,
    require_scripted_model,
)
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.responses import echoed_prompt
from llm_conformance.suites.shared.server.scripted_model import scripted_model_of
from llm_conformance.suites.tools.messages import Json
from llm_conformance.suites.tools.outputs import parsed_message
from llm_conformance.suites.tools.tool_template import ToolTemplate, chat_completions_body
from llm_conformance.suites.tools.turn_scripts import TurnScript, TurnScriptBuilder

# Request fields that make a server return the generated ids: vLLM's, and llama-server's.
TOKEN_ID_FIELDS = ({"return_token_ids": True}, {"logprobs": True})
CANNOT_RENDER_TURN = NotJudged(
    "not-in-format", "the chat template cannot render this assistant message unambiguously"
)
REASONING_NOT_PARSED = NotJudged(
    "reasoning-not-parsed", "the server does not parse even the simplest reasoning block"
)
CALLS_NOT_PARSED = NotJudged("calls-not-parsed", "the server does not parse even the simplest tool call")
NO_STREAM_INTERVAL = NotJudged(
    "stream-interval", "the server has no option to pass its parser several tokens per chunk"
)
OUTPUT_CONSTRAINED = NotJudged(
    "output-constrained",
    "the server's grammar forced the model to generate different tokens than the test intended",
)


def open_server_with_parser(
    runtime: Runtime, files: Loaded, template: ToolTemplate, small: bool = True
) -> Loaded:
    """If the adapter takes no `parsing` sample, its server detects the tool-call format by itself."""
    model = template.files.model
    sample = TurnScriptBuilder(template, scripted_model_of(model), template.switch_settings).sample_call()
    parameters = {"parsing": sample} if "parsing" in runtime.takes(Server) else {}
    server = open_server(runtime, model, small, **parameters)
    if runtime.is_external_server:
        require_scripted_model(server, files)
    return server


class ToolCallDriver:
    """Sends the test cases that turn_scripts.py describes to one server."""

    def __init__(self, server: Loaded, builder: TurnScriptBuilder, protocol: str) -> None:
        self.builder, self.protocol, self.operation = builder, protocol, protocol_operation(server, protocol)
        # Only this protocol can return the generated ids. The others use the same grammar.
        self._chat = protocol_operation(server, "chat")
        self.parses_calls = self.parses_reasoning = True  # until a check shows that it does not
        self._constrained: dict[str, bool] = {}  # for each case that failed

    def with_builder(self, **changes: Any) -> "ToolCallDriver":
        return ToolCallDriver(self.operation.loaded, replace(self.builder, **changes), self.protocol)

    def for_each_setting(self) -> list["ToolCallDriver"]:
        return [self.with_builder(switch_settings=[switches]) for switches in self.builder.switch_settings]

    def script(self, case: Json) -> TurnScript:
        script = self.builder.build(case)
        assert script
        return script

    def expected_message(self, case: Json) -> Any:
        if (script := self.builder.build(case)) is None:
            return CANNOT_RENDER_TURN
        if script.expected_message["reasoning"] and not self.parses_reasoning:
            return REASONING_NOT_PARSED
        if script.expected_message["calls"] and not self.parses_calls:
            return CALLS_NOT_PARSED
        if "burst" in case and not self.supports_stream_interval:
            return NO_STREAM_INTERVAL
        return script.expected_message

    def can_judge(self, case: Json) -> bool:
        return not isinstance(self.expected_message(case), NotJudged)

    def unstreamed_and_streamed(self, extract: Any, **fields: Any) -> list[Pipeline]:
        def request(case: Json) -> Body:
            script = self.script(case)
            shows_reasoning = (
                self.protocol == "messages" and script.expected_message["reasoning"] and "cut" not in case
            )
            return script.request | fields | ({"shows_reasoning": True} if shows_reasoning else {})

        def streamed_request(case: Json) -> Body:
            return request(case) | ({"stream_interval": case["burst"]} if "burst" in case else {})

        return [
            self.operation.given(request).then(extract),
            self.operation.using(stream=True).given(streamed_request).then(extract),
        ]

    def excuse_constrained_output(self, failure: Failure) -> NotJudged | None:
        """If a server's grammar forced the model to generate other tokens, the right message is unknown."""
        if is_crash_or_hang(failure.actual):
            return None
        return OUTPUT_CONSTRAINED if self.output_is_constrained(failure.input) else None

    def output_is_constrained(self, case: Json, **fields: Any) -> bool:
        if (key := json.dumps(case | fields)) not in self._constrained:
            script = self.script(case)
            self._constrained[key] = self._output_was_constrained(
                replace(script, request=script.request | fields)
            )
        return self._constrained[key]

    def was_excused_as_constrained(self, case: Json) -> bool:
        return self._constrained.get(json.dumps(case), False)

    def describe_output(self, failure: Failure) -> str:
        case = failure.input
        ids = self.script(case).ids[: case.get("cut")]
        text = self.builder.scripted.vocabulary.to_bytes(ids).decode(errors="replace")
        clauses = [f"The model was made to generate {text!r}"]
        if "piece" in case:
            clauses.append(f"in tokens of at most {case['piece']} characters")
        if "burst" in case:
            clauses.append(f"with {case['burst']} tokens per chunk")
        if "cut" in case:
            clauses.append("and was then stopped by max_tokens")
        return ", ".join(clauses) + "."

    def _output_was_constrained(self, script: TurnScript) -> bool:
        """The model generates its stop token at a fixed position, so only the server can end output early."""
        response = self._chat(script.request | self._token_id_fields)
        if isinstance(response, Raised):
            return bool(self._token_id_fields) and self._error_follows_constrained_output(script, response)
        returned, generated = parsed_message(response)["calls"], script.expected_message["calls"]
        lost_a_call = 0 < len(returned) < len(generated) and returned == generated[: len(returned)]
        if lost_a_call and response["finish_reason"] != "length":
            return False  # that is a fault, whether the parser or the grammar dropped the call
        if response["ids"]:
            return self._generated_other_ids(response, script)
        return _completion_tokens(response) > len(script.ids) and self._counts_tokens_correctly

    def _error_follows_constrained_output(self, script: TurnScript, error: Raised) -> bool:
        """The parser may reject what the grammar produced. A truncated response can still show the ids."""
        if script.request["max_tokens"] <= len(script.ids):
            return False
        at_stop, before_stop = (
            self._chat(script.request | self._token_id_fields | {"max_tokens": max_tokens})
            for max_tokens in (len(script.ids), len(script.ids) - 1)
        )
        for response in (at_stop, before_stop):
            if not isinstance(response, Raised) and self._generated_other_ids(response, script):
                return True
        # If the model had been allowed to generate its stop token, a higher limit would not change the error.
        return not isinstance(before_stop, Raised) and at_stop != error

    def _generated_other_ids(self, response: Reply, script: TurnScript) -> bool:
        scripted = self.builder.scripted
        generated = [id for id in response["ids"] or [] if id not in scripted.stop_ids]
        # Log probabilities omit a token that ends in the middle of a character.
        with_logprobs = [
            id
            for count, id in enumerate(script.ids, start=1)
            if scripted.vocabulary.text(script.ids[:count]) is not None
        ]
        return generated not in (script.ids[: len(generated)], with_logprobs[: len(generated)])

    @cached_property
    def _counts_tokens_correctly(self) -> bool:
        """A server need not count the stop token, and may treat a marker before it as a stop token too."""
        if (script := self._simplest_script) is None or isinstance(
            response := self._chat(script.request), Raised
        ):
            return False
        return len(script.ids) - 2 <= _completion_tokens(response) <= len(script.ids)

    @property
    def _simplest_script(self) -> TurnScript | None:
        return self.builder.build(self.builder.simplest_case(self.builder.switch_settings[0]))

    @cached_property
    def _token_id_fields(self) -> Json:
        """The request fields that make this server return the generated ids. Empty if none do."""
        if script := self._simplest_script:
            for fields in TOKEN_ID_FIELDS:
                response = self._chat(script.request | fields)
                if not isinstance(response, Raised) and response["ids"]:
                    return fields
        return {}

    @cached_property
    def supports_stream_interval(self) -> bool:
        """Whether a request can make the server pass several tokens at once to its parser."""
        if (script := self._simplest_script) is None or self.protocol != "chat":
            return False
        stream = self._chat.using(stream=True)
        batched = stream(script.request | {"stream_interval": len(script.ids)})
        if isinstance(batched, Raised) or isinstance(usual := stream(script.request), Raised):
            return False
        return 2 * batched["events"] <= usual["events"]

    def refuses_to_show_reasoning(self) -> bool:
        if self.protocol != "messages" or (script := self._simplest_script) is None:
            return False
        response = self.operation(script.request | {"shows_reasoning": True, "may_refuse": True})
        return not isinstance(response, Raised) and response["refused"] is not None

    def parses_correctly(self, case: Json) -> bool:
        unstreamed, _ = self.unstreamed_and_streamed(parsed_message)
        expected = self.expected_message(case)
        return not isinstance(expected, NotJudged) and unstreamed(case) == expected

    def echoed_suffix_ids(self, switches: Json) -> list[int] | None:
        """The ids that the server adds after the user's message. None if its parser withholds the echo."""
        scripted, request = self.builder.scripted, self.builder.template.request_before({}, switches)
        response = self.operation(chat_completions_body(request, max_tokens=2 * DEFAULT_SPAN))
        if isinstance(response, Raised):
            return None
        ids = echoed_prompt(response, list(scripted.control_words.echo_words.values()))
        if isinstance(ids, list):
            for end in range(len(ids), 0, -1):
                if scripted.vocabulary.to_bytes(ids[:end]).endswith(b"Question"):
                    return ids[end:]
        return None


def _completion_tokens(response: Reply) -> int:
    count = response["usage"].get("completion_tokens") if isinstance(response["usage"], dict) else None
    return count if isinstance(count, int) else 0
