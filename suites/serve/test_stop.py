"""Where a server stops generating, and the finish_reason that it reports."""

from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    Failure,
    Given,
    Loaded,
    Runtime,
    Source,
    classify_text_change,
    rule,
)
from llm_conformance.suites.serve import inputs
from llm_conformance.suites.shared.relations import one_of
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import Endpoint, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.scripted_model import (
    CANNOT_GENERATE,
    ScriptedModel,
    describe_limits,
    most_similar,
    request_explainer,
    scripted_model_of,
)

RESPONSES_STATUSES = {"stop": "completed", "length": "incomplete"}
CLAIMS = ("stop tokens", "stop strings", "max_tokens", "max_completion_tokens", "stop sequence named")


@rule("serve.stop", dict.fromkeys(CLAIMS, "script"), opens=Server)
def test_stop(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Stop tokens, stop strings and `max_tokens` end the response at the right place, with the right
    `finish_reason`.
    """
    scripted = scripted_model_of(model)
    before, after = scripted.common_word_ids[:2]
    stop_token_scripts = [
        scripted.script([scripted.first_token_id, before, id, after]) for id in scripted.stop_ids[:8]
    ]
    for endpoint in working_endpoints(open_server(runtime, model), files, check):
        check_endings = partial(_check_endings, check, scripted, endpoint)
        check_endings("stop tokens", Given(stop_token_scripts))
        if endpoint.can_express(stop=[]):
            check_endings(
                "stop strings", inputs.stop_string_positions(scripted), inputs.random_stop_strings(scripted)
            )
        check_endings("max_tokens", inputs.max_tokens_edge_cases(scripted))
        three_tokens = scripted.script([scripted.first_token_id, before, after])
        if endpoint.protocol == "chat":
            check_endings("max_completion_tokens", Given([three_tokens | {"max_tokens": 2}]))
        if endpoint.protocol == "messages":
            _check_stop_sequence_is_named(
                check,
                scripted,
                endpoint,
                three_tokens | {"stop": ["#", scripted.vocabulary.token_text(before)]},
            )


def _check_endings(
    check: Check,
    scripted: ScriptedModel,
    endpoint: Endpoint,
    label: str,
    fixed: Source,
    generated: Source | None = None,
) -> None:
    def request(script: dict[str, Any]) -> Body:
        body = endpoint.script_request(script)
        if label == "max_completion_tokens":  # the protocol's newer name for the limit
            body[label] = body.pop("max_tokens")
        return body

    for stream, pipeline in enumerate(
        endpoint.unstreamed_and_streamed(request, responses.text_and_finish_reason)
    ):
        check.that(
            label,
            pipeline,
            endpoint.if_servable(scripted.valid_completions),
            *([fixed, endpoint.share_of(generated, bool(stream))] if generated else [fixed]),
            relation=one_of,
            show=lambda f: (most_similar(f.expected, f.actual), f.actual),
            valid_outputs=lambda f: f.expected,
            kind=_failure_kind,
            warn=partial(_missed_stop_token_unknown_to_gguf, scripted, endpoint),
            explain=request_explainer(
                partial(_describe_request, scripted), partial(_describe_difference, scripted, endpoint)
            ),
        )


def _check_stop_sequence_is_named(
    check: Check, scripted: ScriptedModel, endpoint: Endpoint, script: dict[str, Any]
) -> None:
    def stop_in_output(script: dict[str, Any]) -> Any:
        text = scripted.vocabulary.text(script["ids"][: script["max_tokens"]]) or ""
        found = [stop for stop in script["stop"] if stop in text]
        return found[0] if len(found) == 1 else CANNOT_GENERATE

    check.that(
        "stop sequence named",
        endpoint.unstreamed_and_streamed(endpoint.script_request, responses.reported_stop_string),
        endpoint.if_servable(stop_in_output),
        Given([script]),
        kind=lambda _: "differs",
        explain=request_explainer(
            scripted.describe_script,
            lambda f: (
                f"The response does not have stop_reason stop_sequence with stop_sequence {f.expected!r}."
            ),
        ),
    )


def _failure_kind(failure: Failure) -> str:
    (expected, _), (actual, _) = failure.reported_values
    return "differs" if actual == expected else classify_text_change(expected, actual)


def _missed_stop_token_unknown_to_gguf(scripted: ScriptedModel, endpoint: Endpoint, failure: Failure) -> bool:
    """Whether generation ran past a stop token that the server's GGUF has no way to declare."""
    ids = failure.input["ids"]
    position = next((index for index, id in enumerate(ids) if id in scripted.stop_ids), None)
    if (
        failure.raised
        or position is None
        or not endpoint.serves_gguf
        or scripted.gguf_stops_on(ids[position])
    ):
        return False
    before, after = (
        scripted.vocabulary.text(part) or "" for part in (ids[:position], ids[position + 1 : -1])
    )
    text, _ = failure.actual
    return bool(after) and text.startswith(before) and after in text


def _describe_request(scripted: ScriptedModel, failure: Failure) -> str:
    """Omits the limits if `_describe_difference` has named them."""
    return scripted.describe_script(failure) if failure.raised else scripted.describe_output(failure)


def _limit_name(endpoint: Endpoint, failure: Failure) -> str:
    if endpoint.protocol == "responses":
        return "max_output_tokens"
    return failure.claim.label if failure.claim.label.startswith("max_") else "max_tokens"


def _describe_difference(scripted: ScriptedModel, endpoint: Endpoint, failure: Failure) -> str:
    (expected, expected_reason), (actual, reason) = failure.reported_values
    limits = describe_limits(failure.input).replace("max_tokens", _limit_name(endpoint, failure))
    if endpoint.protocol == "responses":
        reason, expected_reason = (RESPONSES_STATUSES.get(each, each) for each in (reason, expected_reason))
    subject = f"With {limits}, the server" if limits else "For output with a stop token, the server"
    if actual == expected:
        summary = f"{subject} reported the finish reason {reason}, expected {expected_reason}."
    else:
        summary = f"{subject} returned {actual!r}, expected {expected!r}."
        if reason != expected_reason:
            summary += f" It reported the finish reason {reason}, expected {expected_reason}."
    if _missed_stop_token_unknown_to_gguf(scripted, endpoint, failure):
        summary += " The model's config lists a stop token at that point, but a GGUF has no field for it."
    return summary
