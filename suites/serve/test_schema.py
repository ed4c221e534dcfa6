"""Structured output: the scripted model generates valid and invalid instances under a JSON schema."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Given, Loaded, NotJudged, Pipeline, Runtime, Subset, rule
from llm_conformance.suites.shared.server import schema_cases, schema_outputs
from llm_conformance.suites.shared.server.endpoints import MIN_RESPONSES_LIMIT, Endpoint, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server, search_step
from llm_conformance.suites.shared.server.schema_cases import SchemaCase, instance_text
from llm_conformance.suites.shared.server.scripted_model import CANNOT_GENERATE, scripted_model_of

CLAIMS = dict.fromkeys(("schema applies", "invalid instance", "valid instance"), "schema") | {
    "json_object": "text"
}
OTHER_VALIDITY = NotJudged("other-validity", "the other check is the one for this instance")
MAX_INSTANCE_TOKENS = 200


@rule("serve.schema", CLAIMS, opens=Server)
def test_schema(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Under a JSON schema, a valid answer comes through unchanged, and an invalid one never does. A schema
    that cannot be enforced is refused with a 4xx.
    """
    protocols = ["chat", "responses", "messages"]
    for endpoint in working_endpoints(open_server(runtime, model), files, check, protocols, imported=False):
        if endpoint.can_express(response_format={"type": "json_object"}):
            _check_json_object(_Scripts(endpoint), check)
        _check_schemas(endpoint, check)


@dataclass(frozen=True)
class _Scripts:
    endpoint: Endpoint
    form: str = "{}"  # of the model's whole output, around the JSON

    def ids(self, text: str) -> list[int]:
        scripted = scripted_model_of(self.endpoint.server.served)
        ids = scripted.encode(self.form.format(text))
        return [*ids, scripted.stop_ids[0]] if ids and scripted.can_generate(ids) else []

    def request(self, text: str, response_format: dict[str, Any]) -> Body:
        ids = self.ids(text)
        request = self.endpoint.request_to_generate(ids, max(len(ids) + 1, MIN_RESPONSES_LIMIT))
        return request | {"response_format": response_format, "may_refuse": True}

    def expected(self, text: str, schema: dict[str, Any]) -> Any:
        if not 0 < len(self.ids(text)) <= MAX_INSTANCE_TOKENS:
            return CANNOT_GENERATE
        return {"schema": schema, "generated": text, "max_tokens": self.request(text, {})["max_tokens"]}

    def pipeline(self) -> Pipeline:
        return self.endpoint.operation.given(
            lambda case: self.request(instance_text(case), schema_cases.response_format(case))
        ).then(schema_outputs.text_and_ending)

    def passes_simplest_instance(self) -> bool:
        output = self.pipeline()(case := schema_cases.SIMPLEST_VALID_CASE)
        return isinstance(output, dict) and output["text"] == instance_text(case)


def _check_json_object(scripts: _Scripts, check: Check) -> None:
    pipeline = scripts.endpoint.operation.given(lambda text: scripts.request(text, {"type": "json_object"}))
    check.that(
        "json_object",
        pipeline.then(schema_outputs.text_and_ending),
        lambda text: scripts.expected(text, {"type": "object"}),
        Given(["Fine"]),
        **schema_cases.nothing_invalid_options(lambda _: "The request had the response format json_object."),
    )


def _check_schemas(endpoint: Endpoint, check: Check) -> None:
    # For some models, a server's grammar wants a code block, which its parser then removes.
    candidates = [_Scripts(endpoint), _Scripts(endpoint, "```json\n{}\n```")]
    scripts = next(filter(_Scripts.passes_simplest_instance, candidates), candidates[0])
    pipeline = scripts.pipeline()

    def expected_if(valid: bool) -> Callable[[SchemaCase], Any]:
        return lambda case: (
            scripts.expected(instance_text(case), schema_cases.root_schema(case))
            if schema_cases.is_valid(case) == valid
            else OTHER_VALIDITY
        )

    nothing_invalid = schema_cases.nothing_invalid_options(schema_cases.describe_schema)
    simplest = Given([schema_cases.SIMPLEST_INVALID_CASE])
    if not check.that("schema applies", pipeline, expected_if(False), simplest, **nothing_invalid):
        check.skip(f"other schemas were not tested through {endpoint.protocol}, which ignores the simplest")
        return
    # The protocols share one grammar, so only the first gets the whole search.
    step = search_step(endpoint.server) * (1 if endpoint.protocol == "chat" else 6)
    invalid, valid = (Subset(schema_cases.random_cases(each), step=step) for each in (False, True))
    check.that("invalid instance", pipeline, expected_if(False), invalid, **nothing_invalid)
    unchanged = schema_cases.unchanged_options(schema_cases.describe_schema)
    check.that(
        "valid instance",
        pipeline,
        expected_if(True),
        Given([schema_cases.SIMPLEST_VALID_CASE]),
        valid,
        **unchanged,
    )
