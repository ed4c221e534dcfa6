"""Proxies that each inject one fault. `forward(body)` returns the response of the upstream server."""

import json
import time
import unicodedata
import urllib.error
import urllib.request
from functools import partial

from fakes.openai_server import json_response

FAULTS = {}
STATE = {}  # for faults that keep state between requests


def proxy(upstream, fault=lambda body, forward: forward(body)):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def forward(path, body):
        request = urllib.request.Request(
            upstream.removesuffix("/v1") + path,
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            response = opener.open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers["Content-Type"], response.read()

    return lambda path, body, _: fault(body, partial(forward, path)) if body else forward(path, body)


def injects_fault(property, claim):
    return lambda fault: FAULTS.setdefault(fault.__name__, (property, claim, fault))


def replace_in_response(response, old, new):
    status, content_type, content = response
    return status, content_type, content.replace(old.encode(), new.encode())


def map_contents(body, change):
    if "messages" not in body:
        return body
    return body | {
        "messages": [message | {"content": change(message["content"])} for message in body["messages"]]
    }


@injects_fault("serve.prompt", "chat")
def drops_the_system_message(body, forward):
    kept = [message for message in body.get("messages", []) if message["role"] != "system"]
    return forward(body | {"messages": kept} if kept else body)


@injects_fault("serve.prompt", "chat")
def normalizes_unicode(body, forward):
    return forward(map_contents(body, lambda c: unicodedata.normalize("NFC", c) if type(c) is str else c))


@injects_fault("serve.prompt", "content in parts")
def keeps_only_the_first_part(body, forward):
    return forward(map_contents(body, lambda content: content if type(content) is str else content[:1]))


@injects_fault("serve.prompt", "image")
def drops_images(body, forward):
    def without_images(content):
        return content if type(content) is str else [part for part in content if part["type"] == "text"]

    return forward(map_contents(body, without_images))


@injects_fault("serve.prompt", "completion")
def doubles_bos(body, forward):
    return forward(body | {"prompt": "<|begin_of_text|>" + body["prompt"]} if "prompt" in body else body)


@injects_fault("serve.text", "text")
def drops_carriage_returns(body, forward):
    return replace_in_response(forward(body), r"\r", "")


@injects_fault("serve.text", "stray bytes")
def fails_on_invalid_utf8(body, forward):
    response = forward(body)
    return json_response({"error": "invalid UTF-8"}, 500) if rb"\ufffd" in response[2] else response


@injects_fault("serve.text", "well formed")
def never_sends_done(body, forward):
    return replace_in_response(forward(body), "data: [DONE]\n\n", "")


@injects_fault("serve.text", "well formed")
def gives_unstreamed_choice_index_1(body, forward):
    return (
        forward(body)
        if body.get("stream")
        else replace_in_response(forward(body), '"index": 0', '"index": 1')
    )


@injects_fault("serve.stop", "stop strings")
def uses_only_the_first_stop_string(body, forward):
    return forward(body | {"stop": body["stop"][:1]} if isinstance(body.get("stop"), list) else body)


@injects_fault("serve.stop", "max_tokens")
def reports_stop_for_length_when_streaming(body, forward):
    return replace_in_response(forward(body), '"length"', '"stop"' if body.get("stream") else '"length"')


@injects_fault("serve.stop", "stop tokens")
def reports_length_for_stop(body, forward):
    return replace_in_response(forward(body), '"finish_reason": "stop"', '"finish_reason": "length"')


@injects_fault("serve.usage", "completion tokens")
def omits_usage_when_streaming(body, forward):
    return forward({name: value for name, value in body.items() if name != "stream_options"})


@injects_fault("serve.usage", "prompt tokens of a chat")
def undercounts_prompt_tokens(body, forward):
    if body.get("stream"):
        return forward(body)
    response = json.loads(forward(body)[2])
    response["usage"]["prompt_tokens"] -= 1
    response["usage"]["total_tokens"] -= 1
    return json_response(response)


@injects_fault("serve.concurrent", "sent in turn")
def caches_by_prompt_prefix(body, forward):
    if "messages" not in body:
        return forward(body)
    return forward(body | {"messages": STATE.setdefault(str(body["messages"])[:120], body["messages"])})


@injects_fault("serve.concurrent", "sent together")
def shares_max_tokens_between_requests(body, forward):
    STATE["limit"] = body["max_tokens"]
    time.sleep(0.05)
    return forward(body | {"max_tokens": STATE["limit"]})
