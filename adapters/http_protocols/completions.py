"""OpenAI's text completions. Their replies differ from chat completions only within a choice."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.http_protocols import chat
from llm_conformance.adapters.http_protocols.replies import split_stream

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Body, Reply


def can_express(request: Body) -> bool:
    return "prompt" in request and not request.keys() & {"response_format", "max_completion_tokens"}


def wire_request(request: Body) -> Body:
    """Here `logprobs` is the number of alternatives."""
    body = {name: value for name, value in request.items() if name != "top_logprobs"}
    if "top_logprobs" in request:
        body["logprobs"] = request["top_logprobs"]
    return body


def as_chat_choice(choice: Any) -> Any:
    if "text" not in choice and choice.keys() & {"message", "delta"}:
        raise KeyError("text")
    message, logprobs = {"role": "assistant", "content": choice.get("text")}, choice.get("logprobs") or {}
    tokens = logprobs.get("tokens") or []
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    entries = [
        {
            "token": token,
            "logprob": logprobs["token_logprobs"][index],
            "top_logprobs": [
                {"token": text, "logprob": value} for text, value in (tops[index] or {}).items()
            ],
        }
        for index, token in enumerate(tokens)
    ]
    # llama-server uses the form of chat completions. serve.logprobs reports that, and others can still read
    # it.
    entries = entries or [entry | {"is_in_other_form": True} for entry in logprobs.get("content") or []]
    return choice | {"message": message, "delta": message, "logprobs": {"content": entries}}


def parse_response(response: Any) -> Reply:
    return chat.parse_response(response | {"choices": list(map(as_chat_choice, response["choices"]))})


def parse_stream(content: str, content_type: str) -> Reply:
    data, chunks, flaws = split_stream(content, content_type)
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or []]
    flaws["a choice has no text"] = any("text" not in choice for choice in choices)
    for chunk in chunks:
        if chunk.get("choices"):
            chunk["choices"] = list(map(as_chat_choice, chunk["choices"]))
    return chat.assemble_chunks(data, chunks, flaws)
