"""The parts of serve.schema that need a server's parser: strict tools, and a schema after reasoning."""

import json
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Given, Loaded, Runtime, rule
from llm_conformance.suites.shared.server import schema_cases, schema_outputs
from llm_conformance.suites.shared.server.schema_cases import SchemaCase, instance_text
from llm_conformance.suites.tools.driver import CANNOT_RENDER_TURN, ToolCallDriver
from llm_conformance.suites.tools.messages import SIMPLE_CALL, Json
from llm_conformance.suites.tools.working_drivers import drivers_that_parse_calls

REASONING_ANSWER: Json = {"reasoning": "Thought", "content": "Answer"}
NOT_IN_ENUM: SchemaCase = {"schema": {"type": "integer", "enum": [1, 2]}, "value": 3}


@rule("serve.schema", dict.fromkeys(("strict tool", "schema after reasoning"), "schema"), opens=Server)
def test_with_parser(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """The same holds for the arguments of a strict tool, and for an answer that follows reasoning."""
    if not runtime.provides(Server) or "tool" not in model.tool_template:
        return
    for driver in drivers_that_parse_calls(runtime, files, model, check):
        _check_strict_tool(driver, check)
        reasons = driver.builder.build(REASONING_ANSWER)
        if reasons and reasons.expected_message["reasoning"] and driver.parses_correctly(REASONING_ANSWER):
            _check_after_reasoning(driver, check)


def _expected(driver: ToolCallDriver, turn: Json, case: SchemaCase) -> Any:
    if (script := driver.builder.build(turn)) is None:
        return CANNOT_RENDER_TURN
    limit = script.request["max_tokens"]
    return {"schema": schema_cases.root_schema(case), "generated": instance_text(case), "max_tokens": limit}


def _check_strict_tool(driver: ToolCallDriver, check: Check) -> None:
    def turn(case: SchemaCase) -> Json:
        return {"calls": [SIMPLE_CALL | {"arguments": {"word": case["value"]}}]}

    def request(case: SchemaCase) -> Body:
        body = driver.script(turn(case)).request
        [tool] = json.loads(json.dumps(body["tools"]))
        tool["function"] |= {"parameters": schema_cases.root_schema(case), "strict": True}
        return body | {"tools": [tool], "may_refuse": True}

    check.that(
        "strict tool",
        driver.operation.given(request).then(schema_outputs.arguments_and_ending),
        lambda case: _expected(driver, turn(case), case),
        Given([NOT_IN_ENUM]),
        **schema_cases.nothing_invalid_options(
            lambda f: f"These are the arguments of a strict tool. {schema_cases.describe_schema(f)}"
        ),
    )


def _check_after_reasoning(driver: ToolCallDriver, check: Check) -> None:
    def turn(case: SchemaCase) -> Json:
        return {"reasoning": "Thought", "content": instance_text(case)}

    def request(case: SchemaCase) -> Body:
        body = {name: value for name, value in driver.script(turn(case)).request.items() if name != "tools"}
        return body | {"response_format": schema_cases.response_format(case), "may_refuse": True}

    check.that(
        "schema after reasoning",
        driver.operation.given(request).then(schema_outputs.text_and_ending),
        lambda case: _expected(driver, turn(case), case),
        Given([schema_cases.SIMPLEST_INVALID_CASE]),
        **schema_cases.nothing_invalid_options(
            lambda f: f"The model reasoned first. {schema_cases.describe_schema(f)}"
        ),
    )
