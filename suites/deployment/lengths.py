"""How many tokens a prompt should have, and what another count says about the cause."""

from typing import Any

from llm_conformance.fixtures.oracle import oracle_of
from llm_conformance.harness.api import Check, Failure, Given
from llm_conformance.suites.shared.prompt_ids import Prompt, valid_lengths, valid_prompt_ids
from llm_conformance.suites.shared.server import responses
from llm_conformance.suites.shared.server.echo import NO_EXPECTED_PROMPT
from llm_conformance.suites.shared.server.real_model import RealEndpoint
from llm_conformance.suites.shared.server.scripted_model import request_explainer

LENGTH_CLAIMS = {"chat length": "messages", "completion length": "text"}
# The keys are stored as the kinds of findings.
ADVICE_BY_CAUSE = {
    "no count": "The response has no usage.prompt_tokens.",
    "missing BOS": "The BOS token is probably missing.",
    "extra BOS": "The server probably adds a BOS token of its own.",
    "dropped system message": "The server probably drops the system message.",
    "truncation": "The server probably truncates the prompt: give it a larger context.",
    "another template": "The server probably uses another chat template than the model's.",
    "added text": "The server probably wraps the text in a chat template.",
    "another tokenizer": "The server probably has another tokenizer, or another model.",
}
MIN_TRUNCATED_TOKENS = 200


def check_prompt_lengths(
    check: Check, endpoint: RealEndpoint, prompts: list[Prompt], label: str = "", **variables: Any
) -> bool:
    """`variables` are sent as chat_template_kwargs."""
    files, model = endpoint.files, endpoint.server.model
    fields = {"chat_template_kwargs": variables, "may_refuse": True} if variables else {}

    def cause(failure: Failure) -> str:
        return _likely_cause(endpoint, failure.input, failure.actual, failure.expected)

    def describe(failure: Failure) -> str:
        what, source = ("chat", "template") if endpoint.chat else ("text", "tokenizer")
        if failure.actual is None:
            return ADVICE_BY_CAUSE["no count"]
        setting = "".join(f" with {name}={value}" for name, value in variables.items())
        return (
            f"For a {what}{setting}, the server counts {failure.actual} prompt tokens, but the model's own "
            f"{source} gives {failure.expected[0]}. {ADVICE_BY_CAUSE[cause(failure)]}"
        )

    return check.that(
        label or ("chat length" if endpoint.chat else "completion length"),
        endpoint.operation.given(lambda prompt: endpoint.request(prompt, 1) | fields).then(
            responses.prompt_tokens_unless_refused
        ),
        lambda prompt: valid_lengths(files, model, prompt, **variables) or NO_EXPECTED_PROMPT,
        Given(prompts),
        relation=responses.is_one_of_or_refused,
        show=lambda f: ({"prompt_tokens": f.expected[0]}, {"prompt_tokens": f.actual, "cause": cause(f)}),
        kind=cause,
        # As with the scripted model, a BOS that is added to a chat without one is only a warning.
        warn=lambda f: (
            not f.raised and endpoint.chat and cause(f) == "extra BOS" and not _has_bos(endpoint, f.input)
        ),
        explain=request_explainer(lambda _: "", describe),
    )


def _has_bos(endpoint: RealEndpoint, prompt: Prompt) -> bool:
    model = endpoint.server.model
    bos = oracle_of(model).vocabulary.ids.get(model.token("bos") or "")
    return any(ids[0] == bos for ids in valid_prompt_ids(endpoint.files, model, prompt))


def _likely_cause(endpoint: RealEndpoint, prompt: Prompt, count: Any, valid: list[int]) -> str:
    model = endpoint.server.model
    if type(count) is not int:
        return "no count"
    if count + 1 in valid and _has_bos(endpoint, prompt):
        return "missing BOS"
    if count - 1 in valid and model.token("bos"):
        return "extra BOS"
    if count < min(valid) * 0.9 and min(valid) > MIN_TRUNCATED_TOKENS:
        return "truncation"
    if isinstance(prompt, str):
        return "added text" if count > max(valid) + 4 else "another tokenizer"
    others = [message for message in prompt if message["role"] != "system"]
    if others != prompt and count in valid_lengths(endpoint.files, model, others):
        return "dropped system message"
    return "another template"
