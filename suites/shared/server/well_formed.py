"""The claims that a response follows its protocol, which the properties on text and on tool calls share."""

from collections.abc import Callable, Iterable
from typing import Any

from llm_conformance.harness.api import Check, Failure, NotJudged, Pipeline, Source
from llm_conformance.suites.shared.server import sdks
from llm_conformance.suites.shared.server.scripted_model import request_explainer

SDK_CLAIM = "accepted by the SDK"


def check_sdk_accepts(
    check: Check,
    pipelines: Callable[[Any], Iterable[Pipeline]],
    can_judge: Callable[[Any], Any],
    sources: list[Source],
    describe_request: Callable[[Failure], str],
) -> None:
    """`pipelines(extract)` sends an input, and `can_judge` returns a NotJudged if that is impossible."""
    check.that(
        SDK_CLAIM,
        pipelines(sdks.raw_response),
        lambda input: reason if isinstance(reason := can_judge(input), NotJudged) else "accepted",
        *sources,
        relation=sdks.sdk_agrees,
        show=lambda f: (f.actual["message"], sdks.read_with_sdk(f.actual)),
        kind=lambda f: "is rejected" if isinstance(f.reported_values[1], str) else "differs",
        explain=request_explainer(describe_request, _describe_sdk_result),
    )


def _describe_sdk_result(failure: Failure) -> str:
    expected, actual = failure.reported_values
    sdk = "anthropic" if failure.actual["raw"]["protocol"] == "messages" else "openai"
    if isinstance(actual, str):
        return f"The official {sdk} SDK cannot read the response: {actual.rstrip('.')}."
    return (
        f"The official {sdk} SDK assembles the message {actual}, but the response's events hold {expected}."
    )


def describe_protocol_violations(failure: Failure) -> str:
    return f"The response violates its protocol: {'; '.join(failure.actual)}."
