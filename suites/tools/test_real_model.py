"""Tools on a server with the real model: the prompt's length, the model's own call, and forced calls."""

import json
import re
from typing import Any

from llm_conformance.adapters.errors import Raised, Unsupported
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.call_formats import call_format
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, rule
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.real_model import RealEndpoint, real_endpoints, unless_repeatable
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.server.well_formed import (
    SDK_CLAIM,
    check_sdk_accepts,
    describe_protocol_violations,
)
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.conversations import tool_call
from llm_conformance.suites.tools.messages import PLAIN_DESCRIPTION, SIMPLE_CALL, Json, tools_for
from llm_conformance.suites.tools.prompt_lengths import PromptLengths
from llm_conformance.suites.tools.prompts import simplest_first_claims
from llm_conformance.suites.tools.restrictions import OTHER_CALL, PROBLEM_BY_CLAIM, RESTRICTIONS
from llm_conformance.suites.tools.tool_template import (
    CALL_TURN,
    CONVERSATION_WITH_ONE_CALL,
    CONVERSATION_WITHOUT_CALLS,
    ToolTemplate,
    require_tool_template,
)

CHAT_PROTOCOLS = ["chat", "responses", "messages"]
ASK_FOR_CALL = f'Call the tool {SIMPLE_CALL["name"]} with the word "a". Do nothing else.'
MAX_CALL_TOKENS, MAX_TOKENS_WITH_REASONING = 64, 384
LONGER_CONVERSATION: Json = {
    "system": "Rules",
    "turns": [{"calls": [tool_call(word="b", count=2) | {"result": '{"n": 1}'}]}, {}, {"user": "More"}],
}


def _setup_advice(model: Model) -> str:
    format, flags = call_format(model), []
    if format.vllm_tool_parser:
        flags.append(f"vLLM needs --enable-auto-tool-choice --tool-call-parser {format.vllm_tool_parser}")
    if names := format.ollama_renderer_and_parser:
        flags.append(f"Ollama's Modelfile needs RENDERER {names[0]} and PARSER {names[1]}")
    return f"For this model's tools, {', '.join(['llama-server needs --jinja', *flags])}."


@rule("tools.prompt", simplest_first_claims("prompt's length") | {"unusable tools": "name"}, real_model=True)
def test_prompt_length(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """With a real model, only the length is checked.

    Tools that its template cannot render must be refused.
    """
    for endpoint in real_endpoints(server, files, check, CHAT_PROTOCOLS):
        if "tool" not in model.tool_template:
            _check_tools_are_not_dropped(endpoint, check)
            continue
        lengths = PromptLengths(server, require_tool_template(files, model), endpoint.protocol)
        lengths.adopt_servers_defaults()
        for label, conversation in {
            "prompt's length with tools": CONVERSATION_WITHOUT_CALLS,
            "prompt's length with a call": CONVERSATION_WITH_ONE_CALL,
            "prompt's length": LONGER_CONVERSATION,
        }.items():
            if not check.that(
                label,
                lengths.count_prompt_tokens,
                lengths.expected_lengths,
                Given([conversation | {"description": PLAIN_DESCRIPTION}]),
                relation=outputs.is_valid_length,
                show=lambda f: (f.expected["lengths"][0], f.actual),
                valid_outputs=lambda f: f.expected["lengths"],
                explain=request_explainer(lambda _: _setup_advice(model), lengths.describe_wrong_length),
            ):
                check.skip(f"longer conversations were not tested through {endpoint.protocol}")
                break


def _check_tools_are_not_dropped(endpoint: RealEndpoint, check: Check) -> None:
    request = endpoint.request(ASK_FOR_CALL, 1)
    with_tools = request | {"tools": tools_for([SIMPLE_CALL], PLAIN_DESCRIPTION), "may_refuse": True}
    if responses.usage_counts(endpoint.first_response)["prompt_tokens"] is None:
        raise Unsupported("the server does not report prompt_tokens")
    check.that(
        "unusable tools",
        endpoint.operation.given(lambda _: with_tools).then(responses.prompt_tokens_unless_refused),
        endpoint.operation.given(lambda _: request).then(outputs.prompt_tokens),
        Given([SIMPLE_CALL["name"]]),
        relation=responses.is_longer_or_refused,
        explain=request_explainer(
            lambda _: "The model's chat template has no tools, so the request should get a 4xx.",
            lambda _: "The server accepts tools, but leaves them out of the prompt.",
        ),
    )


def _request_for_call(endpoint: RealEndpoint, template: ToolTemplate) -> Body:
    can_turn_off = "enable_thinking" in template.switch_defaults and endpoint.protocol == "chat"
    reasons = bool(template.message_format.reasoning_keys) and not can_turn_off
    request = endpoint.request(ASK_FOR_CALL, MAX_TOKENS_WITH_REASONING if reasons else MAX_CALL_TOKENS)
    request["tools"] = tools_for([SIMPLE_CALL, OTHER_CALL], PLAIN_DESCRIPTION)
    return request | ({"chat_template_kwargs": {"enable_thinking": False}} if can_turn_off else {})


@rule(
    "tools.parse",
    dict.fromkeys(("plain call", "streamed call", "well formed", SDK_CLAIM), "answer"),
    real_model=True,
)
def test_parse(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A real model is asked for one call, which must not come back as text, and is the same when streamed."""
    template = require_tool_template(files, model)
    for endpoint in real_endpoints(server, files, check, CHAT_PROTOCOLS):
        _check_own_call(endpoint, template, check)


def _check_own_call(endpoint: RealEndpoint, template: ToolTemplate, check: Check) -> None:
    request = _request_for_call(endpoint, template)

    def pipelines(extract: Any) -> list[Any]:
        send = endpoint.operation.given(lambda _: request)
        return [send.then(extract), send.using(stream=True).then(extract)]

    def describe_request(_: Failure) -> str:
        return "The model was asked to call a tool."

    whole, streamed = pipelines(outputs.parsed_message)
    first, call_text = (remembered := whole.remembered())(CALL_TURN), _call_as_text(template)
    if not (
        isinstance(first, Raised) or first["calls"] or not outputs.has_no_unparsed_call(first, call_text)
    ):
        check.skip(f"the model did not make the call that it was asked for through {endpoint.protocol}")
        return
    if not check.that(
        "plain call",
        remembered,
        lambda _: call_text,
        Given([CALL_TURN]),
        relation=outputs.has_no_unparsed_call,
        show=lambda f: ({"calls": CALL_TURN["calls"]}, f.actual),
        explain=request_explainer(
            lambda _: _setup_advice(endpoint.server.model),
            lambda f: f"The model's tool call comes back as text: {f.actual['content'][:100]!r}.",
        ),
    ):
        return
    check.that(
        "streamed call",
        streamed,
        whole,
        Given([CALL_TURN]),
        relation=outputs.same_calls,
        excuse=lambda f: unless_repeatable(f, lambda: whole(CALL_TURN) == f.expected),
        explain=request_explainer(
            describe_request,
            lambda f: (
                f"A stream has the calls {f.actual['calls']}, but a whole response {f.expected['calls']}."
            ),
        ),
    )
    check.that(
        "well formed",
        pipelines(outputs.tool_call_violations),
        lambda _: [],
        Given([CALL_TURN]),
        explain=request_explainer(describe_request, describe_protocol_violations),
    )
    check_sdk_accepts(check, pipelines, lambda _: True, [Given([CALL_TURN])], describe_request)


def _call_as_text(template: ToolTemplate) -> str:
    """The call as the template writes it, without whitespace or the markers, which a server may hide."""
    rendered = template.render_turn(CALL_TURN, {}) or json.dumps(SIMPLE_CALL)
    return "".join(re.sub(r"<[^<>=]*>|\[/?[A-Z_]+\]", "", rendered).split())


@rule("tools.choice", dict.fromkeys(("required", "named tool"), "answer"), real_model=True)
def test_choice(server: Loaded, files: Loaded, model: Model, check: Check) -> None:
    """A real model is asked for a greeting when a call is required, and for another tool than the named
    one.
    """
    template = require_tool_template(files, model)
    for endpoint in real_endpoints(server, files, check, CHAT_PROTOCOLS):
        for label, prompt in {"required": "Say hello. Call no tool.", "named tool": ASK_FOR_CALL}.items():
            fields, turn = RESTRICTIONS[label]
            request = _request_for_call(endpoint, template) | fields | {"may_refuse": True}
            request["messages"] = endpoint.request(prompt)["messages"]
            _check_restriction(endpoint, check, label, request, turn)


def _check_restriction(endpoint: RealEndpoint, check: Check, label: str, request: Body, turn: Json) -> None:
    check.that(
        label,
        endpoint.operation.given(lambda _: request).then(outputs.call_names_and_ending),
        lambda _: {"restriction": label, "name": OTHER_CALL["name"], "max_tokens": request["max_tokens"]},
        Given([turn]),
        relation=outputs.obeys_restriction,
        show=lambda f: ("a response that obeys, or a 4xx", f.actual["names"]),
        explain=request_explainer(
            lambda _: "",
            lambda f: f"{PROBLEM_BY_CLAIM[label]}: its calls are {json.dumps(f.actual['names'])}.",
        ),
    )
