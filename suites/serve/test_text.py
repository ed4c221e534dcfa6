"""The text of a server's response."""

from functools import partial
from itertools import product
from typing import Any

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import (
    Check,
    Effort,
    Failure,
    Given,
    Loaded,
    NotJudged,
    Pipeline,
    Runtime,
    Source,
    classify_text_change,
    rule,
)
from llm_conformance.suites.serve import inputs
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.endpoints import Endpoint, chosen_protocols, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.scripted_model import (
    ScriptedModel,
    most_similar,
    request_explainer,
    scripted_model_of,
)
from llm_conformance.suites.shared.server.well_formed import (
    SDK_CLAIM,
    check_sdk_accepts,
    describe_protocol_violations,
)

CLAIMS = (
    "text",
    "stray bytes",
    "added tokens",
    "leading whitespace",
    "streamed as whole",
    "well formed",
    SDK_CLAIM,
)
HAS_FORMAT_MARKER = NotJudged(
    "format-marker", "the output contains a chat-format marker, such as <think>, that the server may parse"
)


@rule("serve.text", dict.fromkeys(CLAIMS, "ids") | {"invalid JSON": "name"}, opens=Server)
def test_text(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """A server's response is the decoding of the ids that the model generated, whether streamed or not. No
    list of ids makes the request fail, the response follows the protocol, and invalid JSON gets a 4xx.
    """
    scripted, small = scripted_model_of(model), open_server(runtime, model)
    # Tokens from all over the vocabulary need a server that has them.
    whole = small if check.effort is Effort.QUICK else open_server(runtime, model, small=False)
    for server in dict.fromkeys([small, whole]):
        protocols = PROTOCOLS if server is small else chosen_protocols(check)[:2]
        endpoints = working_endpoints(server, files, check, protocols)
        for endpoint in endpoints:
            _check_endpoint(endpoint, scripted, check, gets_common_inputs=server is small)
        if server is small:
            _check_invalid_json_is_refused(server, [endpoint.protocol for endpoint in endpoints], check)


def _check_invalid_json_is_refused(server: Loaded, protocols: list[str], check: Check) -> None:
    """The protocols share one parser, so only the first that fails is reported."""
    for operation, protocol in product(server.operations(Server.invalid_json), protocols):
        if not check.that(
            "invalid JSON",
            operation,
            lambda _: "a 4xx",
            Given([protocol]),
            relation=responses.is_client_error,
            kind=lambda _: "differs",
            warn=lambda f: not f.raised and f.actual >= 500,
            explain=request_explainer(
                lambda _: "Clients take any other status than a 4xx for success, or send the request again.",
                lambda f: f"A {f.input} request that is not valid JSON gets HTTP {f.actual}.",
            ),
        ):
            return


def _check_endpoint(
    endpoint: Endpoint, scripted: ScriptedModel, check: Check, gets_common_inputs: bool
) -> None:
    vocabulary, effort, usual_prefix = scripted.vocabulary, check.effort, [scripted.first_token_id]

    def pipelines(extract: Any, prefix: list[int] = usual_prefix) -> list[Pipeline]:
        return endpoint.unstreamed_and_streamed(
            lambda ids: endpoint.script_request(scripted.script(prefix + ids)), extract
        )

    def describe_output(failure: Failure, prefix: list[int] = usual_prefix) -> str:
        tokens = scripted.format_tokens(prefix + failure.input)
        return f"The model was made to generate the tokens {tokens} and then a stop token."

    def expected_texts(ids: list[int]) -> Any:
        added = [vocabulary.added[id] for id in ids if id in vocabulary.added]
        if endpoint.chat and any(endpoint.content_prefix_ids or not token.special for token in added):
            return HAS_FORMAT_MARKER
        return scripted.valid_texts(usual_prefix + ids)

    def expected_with_leading_whitespace(ids: list[int]) -> Any:
        """A chat parser may strip the content. A completion continues its prompt, so it needs its space."""
        if isinstance(valid := scripted.valid_texts(ids), NotJudged):
            return valid
        text = valid["texts"][0]
        accepted = [text]
        if endpoint.chat:
            accepted += [text.removeprefix(" "), text.lstrip()]
        elif vocabulary.decoding_may_drop_leading_space:
            accepted.append(text.removeprefix(" "))
        return valid | {"texts": accepted}

    def check_text(
        label: str,
        expected: Any,
        fixed: list[Source],
        generated: list[Source],
        prefix: list[int] = usual_prefix,
    ) -> None:
        for stream, pipeline in enumerate(pipelines(responses.response_text, prefix)):
            check.that(
                label,
                pipeline,
                endpoint.if_servable(expected),
                *fixed,
                *(endpoint.share_of(source, bool(stream)) for source in generated),
                relation=responses.is_valid_text,
                show=lambda f: (most_similar(f.expected["texts"], f.actual), f.actual),
                valid_outputs=lambda f: f.expected["texts"],
                kind=lambda f: classify_text_change(*f.reported_values),
                explain=request_explainer(
                    partial(describe_output, prefix=prefix),
                    lambda f: (
                        f"The server returned {f.actual!r}, but the generated tokens decode to "
                        f"{f.reported_values[0]!r}."
                    ),
                ),
            )

    added_tokens = inputs.added_tokens(scripted, effort)
    if endpoint.server.stand_in is None:
        check_text("text", expected_texts, [], [inputs.random_id_lists(scripted, allow_invalid_utf8=False)])
        check_text(
            "stray bytes", expected_texts, [], [inputs.random_id_lists(scripted, allow_invalid_utf8=True)]
        )
    if endpoint.server.stand_in is None or effort is Effort.QUICK:
        check_text("added tokens", expected_texts, [added_tokens], [])
    if not gets_common_inputs:
        return
    valid_utf8: list[Source] = [inputs.tricky_texts(scripted, effort), inputs.final_characters(scripted)]
    if endpoint.protocol == "chat" or effort is Effort.NIGHTLY:
        valid_utf8.append(inputs.repeated_tokens(scripted, effort))
    check_text(
        "text", expected_texts, valid_utf8, [inputs.random_characters(scripted, allow_invalid_utf8=False)]
    )
    check_text(
        "stray bytes",
        expected_texts,
        [inputs.invalid_utf8(scripted)],
        [inputs.random_characters(scripted, allow_invalid_utf8=True)],
    )
    leading_whitespace = inputs.leading_whitespace(scripted)
    check_text("leading whitespace", expected_with_leading_whitespace, [leading_whitespace], [], prefix=[])

    # A server has a visible choice only for added tokens. It must choose the same whether it streams or not.
    unstreamed, streamed = pipelines(responses.response_text)
    oracle = endpoint.if_servable(expected_texts)
    comparable = [ids for ids in added_tokens.members() if not isinstance(oracle(ids), NotJudged)]
    check.that(
        "streamed as whole",
        streamed,
        unstreamed,
        Given(comparable[: effort.scale(1)]),
        explain=request_explainer(
            describe_output,
            lambda f: (
                f"The server returned {f.actual!r} when streaming, but {f.expected!r} without streaming."
            ),
        ),
    )
    check.that(
        "well formed",
        pipelines(responses.protocol_violations),
        lambda _: [],
        Given([scripted.common_word_ids[:1]]),
        explain=request_explainer(describe_output, describe_protocol_violations),
    )
    split_character = scripted.encode_as_bytes(inputs.FOUR_BYTE_CHARACTER.encode())
    outputs = [scripted.common_word_ids[:1], [*split_character, *scripted.encode('"\n\ndata: a')]]
    check_sdk_accepts(check, pipelines, oracle, [Given(outputs)], describe_output)
