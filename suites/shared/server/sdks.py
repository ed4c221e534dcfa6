"""Reads a response with its protocol's official SDK. Repro scripts run the `read_` functions."""

from __future__ import annotations

import json
import warnings
from functools import lru_cache
from typing import Any


def read_chat(client: Any, request: dict[str, Any], stream: bool) -> dict[str, Any]:
    if stream:
        # The helper's own last step would refuse any response that reached max_tokens.
        with client.chat.completions.stream(**request) as events:
            events.until_done()
            completion = events.current_completion_snapshot
    else:
        completion = client.chat.completions.create(**request)
    message = completion.choices[0].message
    return {"text": message.content or "", "calls": [call.function.name for call in message.tool_calls or []]}


def read_completions(client: Any, request: dict[str, Any], stream: bool) -> dict[str, Any]:
    response = client.completions.create(**request, stream=stream)
    chunks = response if stream else [response]
    return {"text": "".join(choice.text or "" for chunk in chunks for choice in chunk.choices), "calls": []}


def read_responses(client: Any, request: dict[str, Any], stream: bool) -> dict[str, Any]:
    if stream:
        with client.responses.stream(**request) as events:
            response = [event.response for event in events if hasattr(event, "response")][-1]
    else:
        response = client.responses.create(**request)
    calls = [item.name for item in response.output if item.type == "function_call"]
    return {"text": response.output_text, "calls": calls}


def read_messages(client: Any, request: dict[str, Any], stream: bool) -> dict[str, Any]:
    if stream:
        with client.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = client.messages.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    return {"text": text, "calls": [block.name for block in message.content if block.type == "tool_use"]}


READERS = {
    "chat": read_chat,
    "completions": read_completions,
    "responses": read_responses,
    "messages": read_messages,
}
# The SDKs need these arguments. The request goes nowhere.
PLACEHOLDER_REQUESTS: dict[str, dict[str, Any]] = {
    "chat": {"messages": []},
    "completions": {"prompt": ""},
    "responses": {"input": ""},
    "messages": {"messages": [], "max_tokens": 1},
}


def raw_response(response: Any) -> dict[str, Any]:
    """The response as it was received, and the message that our own client read from it."""
    message = {"text": response["text"], "calls": [call["name"] for call in response["calls"]]}
    return {"raw": response["raw"], "message": message}


def sdk_agrees(actual: dict[str, Any], expected: Any) -> bool:
    """Other claims hold the message that our client reads to the right one, whether streamed or not."""
    read, message = read_with_sdk(actual), actual["message"]
    return isinstance(read, dict) and (read["text"].strip(), read["calls"]) == (
        message["text"].strip(),
        message["calls"],
    )


def read_with_sdk(actual: dict[str, Any]) -> Any:
    """The message that the SDK assembles from a recorded response, or the exception that it raises."""
    return _replay(json.dumps(actual["raw"]))


@lru_cache(maxsize=8)
def _replay(raw_as_json: str) -> Any:
    raw = json.loads(raw_as_json)
    client, recorded = _client_without_network(raw["protocol"] == "messages")
    recorded.update(raw)
    request = {"model": "scripted", **PLACEHOLDER_REQUESTS[raw["protocol"]]}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return READERS[raw["protocol"]](client, request, raw["stream"])
    except Exception as error:  # whatever it is, the SDK's user gets it too
        return f"{type(error).__name__}: {error}"[:300]


@lru_cache
def _client_without_network(is_anthropic: bool) -> tuple[Any, dict[str, Any]]:
    """A client whose every request is answered with the contents of the returned dict."""
    import httpx2

    recorded: dict[str, Any] = {}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers={"Content-Type": recorded["type"]}, text=recorded["content"])
    )
    options: Any = {"api_key": "none", "max_retries": 0, "base_url": "http://127.0.0.1"}
    options["http_client"] = httpx2.Client(transport=transport, trust_env=False)
    if is_anthropic:
        import anthropic

        return anthropic.Anthropic(**options), recorded
    import openai

    return openai.OpenAI(**options), recorded
