"""The log probabilities that a server reports, on a model whose distribution is known."""

from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Given, Loaded, Runtime, rule
from llm_conformance.suites.serve import inputs
from llm_conformance.suites.serve.dice import Die
from llm_conformance.suites.shared.server import samples
from llm_conformance.suites.shared.server.endpoints import Endpoint, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.scripted_model import (
    ScriptedModel,
    request_explainer,
    scripted_model_of,
)

ROLLS = 16


@rule("serve.logprobs", {"values": "fields", "bytes": "ids"}, opens=Server)
def test_logprobs(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """Reported log probabilities, tokens and bytes are the true ones, whether streamed or not."""
    protocols = ["chat", "completions", "responses"]
    for endpoint in working_endpoints(open_server(runtime, model), files, check, protocols, imported=False):
        with check.part():
            # Text completions have no bytes.
            if _check_values(Die(endpoint), check) and endpoint.chat:
                _check_bytes(endpoint, scripted_model_of(model), check)


def _check_values(die: Die, check: Check) -> bool:
    def problems(failure: Any) -> list[str]:
        return samples.logprob_problems(failure.actual, failure.expected)

    return check.that(
        "values",
        die.endpoint.unstreamed_and_streamed(
            lambda fields: die.request({"logprobs": True} | fields, ROLLS), samples.text_and_logprobs
        ),
        lambda fields: {"logprobs": die.logprobs, "top": fields.get("top_logprobs", 1)},
        Given([{"top_logprobs": 3}]),
        relation=samples.has_true_logprobs,
        show=lambda f: ([], problems(f)),
        kind=lambda f: "differs" if f.actual["tokens"] else "omits them",
        explain=request_explainer(
            lambda _: "The model drew letters from a known distribution.",
            lambda f: (
                f"The request asks for log probabilities, but in the response {' and '.join(problems(f))}."
            ),
        ),
    )


def _check_bytes(endpoint: Endpoint, scripted: ScriptedModel, check: Check) -> None:
    """A client needs the bytes to put together a character that is split over tokens."""
    prefix = [scripted.first_token_id]

    def request(ids: list[int]) -> Body:
        script = scripted.script(prefix + ids, max_tokens=len(prefix + ids))
        return endpoint.script_request(script) | {"logprobs": True, "top_logprobs": 1, "may_refuse": True}

    split_character = scripted.encode_as_bytes(inputs.TWO_BYTE_CHARACTER.encode())
    check.that(
        "bytes",
        endpoint.unstreamed_and_streamed(request, samples.token_bytes),
        endpoint.if_servable(lambda ids: [list(scripted.vocabulary.to_bytes([id])) for id in prefix + ids]),
        Given([[*split_character, scripted.common_word_ids[0]]]),
        relation=samples.ends_with_or_is_refused,
        explain=request_explainer(
            lambda f: f"The model was made to generate {scripted.format_tokens(prefix + f.input)}.",
            lambda f: f"The log probabilities give the tokens' bytes as {f.actual}, expected {f.expected}.",
        ),
    )
