"""Request fields that restrict which tool calls a response may have. The model is made to disobey them."""

import json
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Runtime, Subset, rule
from llm_conformance.suites.shared.server.opening import search_step
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.tools import outputs
from llm_conformance.suites.tools.conversations import random_turns
from llm_conformance.suites.tools.driver import OUTPUT_CONSTRAINED, ToolCallDriver
from llm_conformance.suites.tools.messages import Json, tools_for
from llm_conformance.suites.tools.restrictions import OTHER_CALL, PROBLEM_BY_CLAIM, RESTRICTIONS
from llm_conformance.suites.tools.working_drivers import drivers_that_parse_calls


@rule("tools.choice", dict.fromkeys([*RESTRICTIONS, "obedient call"], "answer"), opens=Server)
def test_choice(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """`tool_choice` (required, or a named tool) and the switch for parallel calls are enforced or refused."""
    for driver in drivers_that_parse_calls(runtime, files, model, check):
        for label in RESTRICTIONS:
            if _check_restriction(driver, check, label):
                _check_obedient_call(driver, check, label)


def _check_restriction(driver: ToolCallDriver, check: Check, label: str) -> bool:
    fields, simplest = RESTRICTIONS[label]

    def request(case: Json) -> Body:
        script = driver.script(case)
        # Once a grammar has forced the model off its script, it would go on for as long as it may.
        body: Body = script.request | fields | {"max_tokens": len(script.ids) + 1, "may_refuse": True}
        return body | {"tools": [*body["tools"], *tools_for([OTHER_CALL])]}

    def expected(case: Json) -> Any:
        if isinstance(message := driver.expected_message(case), NotJudged):
            return message
        return {"restriction": label, "name": OTHER_CALL["name"], "max_tokens": request(case)["max_tokens"]}

    def disobeys(case: Json) -> bool:
        count = len(driver.script(case).expected_message["calls"]) if driver.can_judge(case) else None
        return (
            count is not None
            and {"required": count == 0, "named tool": count > 0, "one call": count > 1}[label]
        )

    def describe(failure: Failure) -> str:
        return f"{PROBLEM_BY_CLAIM[label]}: its calls are {json.dumps(failure.actual['names'])}."

    options: Any = {
        "relation": outputs.obeys_restriction,
        "show": lambda f: ("a response that obeys, or a 4xx", f.actual["names"]),
        "explain": request_explainer(driver.describe_output, describe),
    }
    if not disobeys(simplest):  # the format has one call per turn
        return False
    pipeline = driver.operation.given(request).then(outputs.call_names_and_ending)
    if not check.that(label, pipeline, expected, Given([simplest]), **options):
        return False
    turns = random_turns(driver.builder.template.special_texts, driver.supports_stream_interval)
    more = Subset(turns, disobeys, step=24 * search_step(driver.operation.loaded))
    return check.that(label, pipeline, expected, more, **options)


def _check_obedient_call(driver: ToolCallDriver, check: Check, label: str) -> None:
    """A restriction must not cost a call that obeys it, unless the server enforces it in its own format."""
    fields = RESTRICTIONS[label][0]

    def expected_names(case: Json) -> Any:
        message = driver.expected_message(case)
        return message if isinstance(message, NotJudged) else [call["name"] for call in message["calls"]]

    check.that(
        "obedient call",
        driver.operation.given(lambda case: driver.script(case).request | fields | {"may_refuse": True}).then(
            outputs.call_names_and_ending
        ),
        expected_names,
        Given([{"calls": [OTHER_CALL]}]),
        relation=outputs.has_calls_or_is_refused,
        excuse=lambda f: OUTPUT_CONSTRAINED if driver.output_is_constrained(f.input, **fields) else None,
        show=lambda f: (f.expected, f.actual["names"]),
        explain=request_explainer(
            driver.describe_output,
            lambda f: (
                f"The model obeyed {json.dumps(fields)}, but the calls returned are {f.actual['names']}."
            ),
        ),
    )
