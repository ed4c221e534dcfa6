"""The claim that at temperature 0, a server picks the token that it reports as the most likely."""

import json

from llm_conformance.harness.api import Check, Failure, Given
from llm_conformance.suites.shared.prompt_ids import Prompt
from llm_conformance.suites.shared.server import predictions
from llm_conformance.suites.shared.server.real_model import RealEndpoint
from llm_conformance.suites.shared.server.scripted_model import request_explainer

GREEDY_CLAIMS = {"best token": "real prompt"}
PENALTY = "forced repetition penalty"
ADVICE_BY_CAUSE = {
    PENALTY: "The server probably forces a repetition penalty, since only tokens that occurred before lose.",
    "suppressed stop token": "The server probably suppresses the stop token, as with --ignore-eos.",
    "forced sampler": "The server probably forces sampling or a logit bias.",
}


def _likely_cause(failure: Failure) -> str:
    losers = [best for _, best in predictions.passed_over(failure.actual)]
    if not any(losers):
        return "suppressed stop token"
    seen = json.dumps(failure.input) + failure.actual["text"]
    return PENALTY if all(token.strip() in seen for token in losers) else "forced sampler"


def check_best_token(check: Check, endpoint: RealEndpoint, prompts: list[Prompt]) -> None:
    def describe(failure: Failure) -> str:
        pairs = predictions.passed_over(failure.actual)
        chosen, best = pairs[0]
        return (
            f"At temperature 0, the server passed over its own most likely token at {len(pairs)} of "
            f"{len(failure.actual['steps'])} steps, first choosing {chosen!r} over "
            f"{repr(best) if best else 'a special token'}. {ADVICE_BY_CAUSE[_likely_cause(failure)]}"
        )

    # Some servers take their defaults from the model's generation_config.json, as its publisher intends.
    model_asks_for_penalty = endpoint.server.model.generation_config.get("repetition_penalty") not in (
        None,
        1,
    )
    check.that(
        "best token",
        endpoint.operation.given(endpoint.request_with_logprobs).then(predictions.prediction),
        lambda _: "the most likely token at each step",
        Given(prompts),
        relation=predictions.is_greedy,
        show=lambda f: (
            f.expected,
            {"cause": _likely_cause(f), "chosen, best": predictions.passed_over(f.actual)},
        ),
        kind=_likely_cause,
        warn=lambda f: model_asks_for_penalty and not f.raised and _likely_cause(f) == PENALTY,
        explain=request_explainer(lambda _: "", describe),
    )
