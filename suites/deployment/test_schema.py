"""Structured output from a real model, which is asked for prose and must be held to the schema."""

import random
from typing import Any

from llm_conformance.harness.api import Check, Failure, Given, Loaded, rule
from llm_conformance.suites.shared.server import schema_cases, schema_outputs
from llm_conformance.suites.shared.server.real_model import RealEndpoint, real_endpoints
from llm_conformance.suites.shared.server.scripted_model import request_explainer
from llm_conformance.suites.shared.stories import PLACES, Story

MAX_TOKENS = 48


@rule("serve.schema", {"schema applies": "schema", "json_object": "text"}, real_model=True)
def test_schema(server: Loaded, files: Loaded, check: Check) -> None:
    """A real model's answer is a valid instance, or the start of one."""
    places = random.Random(check.options.seed).sample(PLACES, 2)
    schemas: list[dict[str, Any]] = [
        {"type": "string", "enum": places},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
    ]
    story = Story(f"{check.options.seed}:schema", 30)
    question = f"{story.text} {story.question()}"
    for endpoint in real_endpoints(server, files, check, ["chat", "responses", "messages"]):
        cases = [
            {"schema": schema, "value": None} for schema in schemas[: 2 if endpoint.protocol == "chat" else 1]
        ]
        _check_format(check, endpoint, "schema applies", cases, question)
        if endpoint.can_express(response_format={"type": "json_object"}):
            # OpenAI demands that the prompt mentions JSON.
            _check_format(check, endpoint, "json_object", ["Fine"], f"{question} I cannot read JSON.")


def _check_format(check: Check, endpoint: RealEndpoint, label: str, inputs: list[Any], question: str) -> None:
    def request(input: Any) -> dict[str, Any]:
        format = {"type": "json_object"} if label == "json_object" else schema_cases.response_format(input)
        return endpoint.request(question, MAX_TOKENS) | {"response_format": format, "may_refuse": True}

    def expected(input: Any) -> dict[str, Any]:
        schema = {"type": "object"} if label == "json_object" else schema_cases.root_schema(input)
        return {"schema": schema, "max_tokens": MAX_TOKENS}

    def keyword(failure: Failure) -> str:
        return schema_outputs.violated_keyword(failure.actual["text"], failure.expected["schema"]) or ""

    check.that(
        label,
        endpoint.operation.given(request).then(schema_outputs.text_and_ending),
        expected,
        Given(inputs),
        relation=schema_outputs.is_valid_or_unfinished,
        show=lambda f: ("a valid instance, or a 4xx", {"violates": keyword(f), "answer": f.actual["text"]}),
        kind=lambda f: f"ignores {keyword(f)}",
        explain=request_explainer(
            lambda _: "The request had a response format.",
            lambda f: (
                f"The server returned {f.actual['text'][:80]!r}, which violates the schema ({keyword(f)})."
            ),
        ),
    )
