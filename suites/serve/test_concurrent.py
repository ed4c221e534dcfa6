"""Requests must not affect each other."""

from functools import partial
from itertools import groupby
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Loaded, Runtime, Subset, rule
from llm_conformance.suites.serve import inputs
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import Endpoint, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server, search_step
from llm_conformance.suites.shared.server.scripted_model import (
    CANNOT_GENERATE,
    ScriptedModel,
    most_similar,
    request_explainer,
    scripted_model_of,
)

RequestCase = dict[str, Any]  # see inputs.py


@rule("serve.concurrent", {"sent together": "requests", "sent in turn": "requests"}, opens=Server)
def test_concurrent(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """A request gets the same response as when sent alone, even if it is concurrent with others, repeated, or
    sent after a cancelled one.
    """
    scripted = scripted_model_of(model)
    for loaded, endpoints in groupby(
        working_endpoints(open_server(runtime, model), files, check), lambda endpoint: endpoint.server
    ):
        _check_server(loaded, list(endpoints), scripted, check)


def _check_server(server: Loaded, endpoints: list[Endpoint], scripted: ScriptedModel, check: Check) -> None:
    def endpoint_for(request: RequestCase) -> Endpoint:
        protocol = request.get("protocol", "chat") if request["chat"] else "completions"
        able = [each for each in endpoints if not request["script"]["stop"] or each.can_express(stop=[])]
        return next((endpoint for endpoint in able if endpoint.protocol == protocol), endpoints[0])

    def continued_length(request: RequestCase) -> int:
        """A prompt can include its own completion only if no template puts tokens between the two."""
        endpoint = endpoint_for(request)
        return 0 if endpoint.chat or endpoint.suffix_length else request.get("said", 0)

    def request_body(request: RequestCase) -> Body:
        body = endpoint_for(request).script_request(request["script"]) | {"stream": request["stream"]}
        if endpoint_for(request).protocol not in ("chat", "completions"):
            body["protocol"] = endpoint_for(request).protocol
        if length := continued_length(request):
            body["prompt"] += scripted.vocabulary.text(request["script"]["ids"][:length]) or ""
        if request.get("hangs_up"):
            body["hangs_up"] = True
        return body

    def request_bodies(requests: list[RequestCase]) -> list[Body]:
        return list(map(request_body, requests))

    def valid_completions(requests: list[RequestCase]) -> Any:
        """Accepts a lost leading space, which serve.text reports."""
        if any(endpoints[0].served_ids(request["script"]["ids"]) is None for request in requests):
            return CANNOT_GENERATE
        expected = []
        for request in _not_cancelled(requests):
            remaining_ids = request["script"]["ids"][continued_length(request) :]
            valid = scripted.valid_completions(request["script"] | {"ids": remaining_ids})
            if valid == CANNOT_GENERATE:
                return CANNOT_GENERATE
            valid += [[text.removeprefix(" "), reason] for text, reason in valid]
            if endpoint_for(request).protocol == "responses":  # serve.stop reports a wrong status
                valid += [[text, "stop"] for text, _ in valid]
            expected.append(valid)
        return expected

    sequential, concurrent = server.operation(Server.in_turn), server.operation(Server.at_once)
    check.that(
        "sent in turn",
        sequential.given(request_bodies).then(responses.texts_and_finish_reasons),
        valid_completions,
        inputs.sequential_requests(scripted),
        relation=responses.all_valid,
        show=lambda f: (list(map(most_similar, f.expected, f.actual)), f.actual),
        explain=request_explainer(partial(_describe_requests, "one after another"), _describe_sequential),
    )

    # The server is compared with itself, so that a fault on a single request is not reported again here.
    alone = sequential.given(lambda requests: request_bodies(_not_cancelled(requests)))
    check.that(
        "sent together",
        concurrent.given(request_bodies).then(responses.texts_finish_reasons_and_usage),
        alone.then(responses.texts_finish_reasons_and_usage),
        inputs.concurrent_requests(scripted),
        Subset(inputs.random_concurrent_requests(scripted), step=search_step(server)),
        explain=request_explainer(partial(_describe_requests, "concurrently"), _describe_concurrent),
    )


def _not_cancelled(requests: list[RequestCase]) -> list[RequestCase]:
    return [request for request in requests if not request.get("hangs_up")]


def _describe_requests(how: str, failure: Failure) -> str:
    description = f"The test sent {len(failure.input)} requests {how}"
    if cancelled := len(failure.input) - len(_not_cancelled(failure.input)):
        description += f", and cancelled {cancelled} of them by disconnecting"
    return f"{description}."


def _describe_sequential(failure: Failure) -> str:
    expected, actual = _format_first_difference(failure)
    return f"One request in a series returned {actual}, expected {expected}."


def _describe_concurrent(failure: Failure) -> str:
    expected, actual = _format_first_difference(failure)
    return f"Sent concurrently, a request returned {actual}, but sent alone it returned {expected}."


def _format_first_difference(failure: Failure) -> tuple[str, str]:
    """The first (expected, actual) responses that differ. Usage is shown only if nothing else differs."""
    expected, actual = next(pair for pair in zip(*failure.reported_values, strict=True) if pair[0] != pair[1])
    if expected[:2] == actual[:2]:
        return f"usage {expected[2]}", f"usage {actual[2]}"
    return (
        f"{expected[0]!r} with finish_reason {expected[1]}",
        f"{actual[0]!r} with finish_reason {actual[1]}",
    )
