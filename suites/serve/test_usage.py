"""The token counts that a server reports in `usage`."""

from functools import partial
from typing import Any

from llm_conformance.adapters.roles import Server
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.api import Check, Failure, Given, Loaded, NotJudged, Pipeline, Runtime, rule
from llm_conformance.suites.serve import inputs
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.echo import UNREADABLE_ECHO, PromptEcho
from llm_conformance.suites.shared.server.endpoints import Endpoint, shortest_limit, working_endpoints
from llm_conformance.suites.shared.server.opening import open_server
from llm_conformance.suites.shared.server.scripted_model import (
    ScriptedModel,
    request_explainer,
    scripted_model_of,
)

INCLUDE_USAGE = {"stream_options": {"include_usage": True}}
STOPPED_ELSEWHERE = NotJudged(
    "other-ending", "the response ends in the wrong place, so its token count is unknown (see serve.stop)"
)


def _usage_pipelines(endpoint: Endpoint, make_request: Any, extract: Any) -> list[Pipeline]:
    """Only a streamed request may have `stream_options`."""
    unstreamed, streamed = endpoint.unstreamed_and_streamed(make_request, extract)
    return [unstreamed, streamed.given(lambda input: make_request(input) | INCLUDE_USAGE)]


@rule("serve.usage", {"completion tokens": "script"}, opens=Server)
def test_completion(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """The token counts that a server reports are correct and add up, whether streamed or not."""
    scripted = scripted_model_of(model)
    ids = [scripted.first_token_id, *scripted.common_word_ids[:3]]
    # The bytes of one character arrive in one event, so a server that counts events gets this wrong.
    split_character = [*ids[:2], *scripted.encode_as_bytes(inputs.FOUR_BYTE_CHARACTER.encode()), ids[2]]
    scripts = [
        scripted.script(split_character),
        scripted.script(ids, max_tokens=3),
        scripted.script(ids, stop=[scripted.vocabulary.token_text(ids[2])]),
    ]
    for endpoint in working_endpoints(open_server(runtime, model), files, check):
        check.that(
            "completion tokens",
            _usage_pipelines(endpoint, endpoint.script_request, responses.text_and_usage),
            endpoint.if_servable(partial(_valid_completion_counts, scripted, endpoint)),
            Given([script for script in scripts if not script["stop"] or endpoint.can_express(stop=[])]),
            endpoint.share_of(inputs.random_limits(scripted)),
            relation=responses.completion_tokens_match,
            excuse=_excuse_wrong_stop,
            show=lambda f: (f.expected["counts"], f.actual[1]),
            explain=request_explainer(scripted.describe_script, _describe_completion_count),
        )


def _valid_completion_counts(scripted: ScriptedModel, endpoint: Endpoint, script: dict[str, Any]) -> Any:
    """The stop token and the tokens of a stop string may or may not be counted."""
    if isinstance(completions := scripted.valid_completions(script), NotJudged):
        return completions
    text, finish_reason = completions[0]
    generated = next(
        count
        for count in range(1, script["max_tokens"] + 1)
        if scripted.valid_completions(script | {"max_tokens": count})[0] == completions[0]
    )
    visible = next(
        count
        for count in range(generated + 1)
        if len(scripted.vocabulary.to_bytes(script["ids"][:count])) >= len(text.encode())
    )
    counts = range(generated if finish_reason == "length" else visible, generated + 1)
    return {
        "texts": [text for text, _ in completions],
        "counts": [len(endpoint.content_prefix_ids) + count for count in counts],
    }


def _excuse_wrong_stop(failure: Failure) -> NotJudged | None:
    """If the text is wrong, the right count is unknown. The counts must still add up."""
    if failure.raised:
        return None
    text, usage = failure.actual
    return (
        STOPPED_ELSEWHERE
        if text not in failure.expected["texts"] and responses.usage_adds_up(usage)
        else None
    )


def _describe_completion_count(failure: Failure) -> str:
    valid_counts, usage = failure.reported_values
    prompt, completion, total = usage.values()
    expected = " or ".join(map(str, valid_counts))
    if completion is None:
        return f"The response has no usage.completion_tokens, expected {expected}."
    if completion not in valid_counts:
        return f"The server reported completion_tokens {completion}, expected {expected}."
    return (
        f"The server reported total_tokens {total}, which is not the sum of "
        f"prompt_tokens {prompt} and completion_tokens {completion}."
    )


@rule(
    "serve.usage",
    {"prompt tokens of a chat": "messages", "prompt tokens of a completion": "text"},
    opens=Server,
)
def test_prompt_count(runtime: Runtime, files: Loaded, model: Model, check: Check) -> None:
    """`prompt_tokens` is the number of ids that the model received, including any that came from a cache."""
    for endpoint in working_endpoints(open_server(runtime, model), files, check):
        echo, text = PromptEcho(endpoint, files, extra_tokens=12), "Count 12 語"
        if not echo.can_be_decoded(check):
            continue
        check.that(
            f"prompt tokens of a {'chat' if endpoint.chat else 'completion'}",
            _usage_pipelines(
                endpoint,
                lambda input, echo=echo: (
                    echo.request(input) | {"max_tokens": shortest_limit(echo.endpoint.protocol)}
                ),
                responses.usage_counts,
            ),
            echo.pipeline(responses.echoed_prompt_length),
            Given([[{"role": "user", "content": text}] if endpoint.chat else text]),
            relation=responses.prompt_tokens_match,
            excuse=lambda f: UNREADABLE_ECHO if f.expected is None and not f.raised else None,
            explain=request_explainer(
                lambda _: "The prompt was sent twice: for the model to echo it, and then to read the usage.",
                lambda f: (
                    f"The server reported prompt_tokens {f.actual['prompt_tokens']}, "
                    f"but the model received {f.expected} tokens."
                ),
            ),
        )
