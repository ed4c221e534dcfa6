"""Where a server stops generating, and the finish_reason that it reports."""

from functools import partial
from itertools import product

from llm_conformance.adapters.roles import Server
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
    ScriptedModel,
    describe_limits,
    most_similar,
    request_explainer,
    scripted_model_of,
)


@rule("serve.stop", dict.fromkeys(("stop tokens", "stop strings", "max_tokens"), "script"), opens=Server)
def test_stop(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Stop tokens, stop strings and `max_tokens` end the response at the right place, with the right
    `finish_reason`.
    """
    scripted = scripted_model_of(model)
    before, after = scripted.common_word_ids[:2]
    stop_token_scripts = [
        scripted.script([scripted.first_token_id, before, id, after]) for id in scripted.stop_ids[:8]
    ]
    fixed_by_claim: dict[str, Source] = {
        "stop tokens": Given(stop_token_scripts),
        "stop strings": inputs.stop_string_positions(scripted),
        "max_tokens": inputs.max_tokens_edge_cases(scripted),
    }
    for endpoint in working_endpoints(open_server(runtime, model), files, check):
        pipelines = endpoint.unstreamed_and_streamed(
            endpoint.script_request, responses.text_and_finish_reason
        )
        for (label, fixed), stream in product(fixed_by_claim.items(), (False, True)):
            generated = endpoint.share_of(inputs.random_stop_strings(scripted), stream)
            check.that(
                label,
                pipelines[stream],
                endpoint.if_servable(scripted.valid_completions),
                *([fixed, generated] if label == "stop strings" else [fixed]),
                relation=one_of,
                show=lambda f: (most_similar(f.expected, f.actual), f.actual),
                kind=_failure_kind,
                warn=partial(_missed_stop_token_unknown_to_gguf, scripted, endpoint),
                explain=request_explainer(
                    partial(_describe_request, scripted), partial(_describe_difference, scripted, endpoint)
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


def _describe_difference(scripted: ScriptedModel, endpoint: Endpoint, failure: Failure) -> str:
    (expected, expected_reason), (actual, reason) = failure.reported_values
    limits = describe_limits(failure.input)
    subject = f"With {limits}, the server" if limits else "For output with a stop token, the server"
    if actual == expected:
        summary = f"{subject} reported finish_reason {reason}, expected {expected_reason}."
    else:
        summary = f"{subject} returned {actual!r}, expected {expected!r}."
        if reason != expected_reason:
            summary += f" It reported finish_reason {reason}, expected {expected_reason}."
    if _missed_stop_token_unknown_to_gguf(scripted, endpoint, failure):
        summary += " The model's config lists a stop token at that point, but a GGUF has no field for it."
    return summary
