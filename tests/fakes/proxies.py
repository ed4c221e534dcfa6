"""Proxies that each do one thing wrong. `forward(body)` gives the answer of the server behind them."""

import json
import time
import unicodedata
import urllib.error
import urllib.request
from functools import partial

from fakes.openai_server import as_json

FAULTS = {}
STATE = {}  # what a fault keeps between requests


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
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.headers["Content-Type"], response.read()

    return lambda path, body, _: fault(body, partial(forward, path)) if body else forward(path, body)


def breaks(property, claim):
    return lambda fault: FAULTS.setdefault(fault.__name__, (property, claim, fault))


def replaced(answer, old, new):
    status, kind, content = answer
    return status, kind, content.replace(old.encode(), new.encode())


def with_contents(body, change):
    if "messages" not in body:
        return body
    return body | {"messages": [each | {"content": change(each["content"])} for each in body["messages"]]}


@breaks("serve.prompt", "chat")
def drops_the_system_message(body, forward):
    kept = [each for each in body.get("messages", []) if each["role"] != "system"]
    return forward(body | {"messages": kept} if kept else body)


@breaks("serve.prompt", "chat")
def normalizes(body, forward):
    return forward(with_contents(body, lambda c: unicodedata.normalize("NFC", c) if type(c) is str else c))


@breaks("serve.prompt", "content in parts")
def keeps_one_part(body, forward):
    return forward(with_contents(body, lambda content: content if type(content) is str else content[:1]))


@breaks("serve.prompt", "completion")
def doubles_bos(body, forward):
    return forward(body | {"prompt": "<|begin_of_text|>" + body["prompt"]} if "prompt" in body else body)


@breaks("serve.text", "text")
def rewrites_line_ends(body, forward):
    return replaced(forward(body), r"\r", "")


@breaks("serve.text", "stray bytes")
def fails_on_a_stray_byte(body, forward):
    answer = forward(body)
    return as_json({"error": "invalid UTF-8"}, 500) if rb"\ufffd" in answer[2] else answer


@breaks("serve.text", "well formed")
def never_says_done(body, forward):
    return replaced(forward(body), "data: [DONE]\n\n", "")


@breaks("serve.text", "well formed")
def numbers_a_whole_answer_from_one(body, forward):
    return forward(body) if body.get("stream") else replaced(forward(body), '"index": 0', '"index": 1')


@breaks("serve.stop", "stop strings")
def heeds_one_stop_string(body, forward):
    return forward(body | {"stop": body["stop"][:1]} if isinstance(body.get("stop"), list) else body)


@breaks("serve.stop", "max_tokens")
def misnames_the_limit_in_streams(body, forward):
    return replaced(forward(body), '"length"', '"stop"' if body.get("stream") else '"length"')


@breaks("serve.stop", "stop tokens")
def misnames_the_end(body, forward):
    return replaced(forward(body), '"finish_reason": "stop"', '"finish_reason": "length"')


@breaks("serve.usage", "completion tokens")
def counts_no_stream(body, forward):
    return forward({name: value for name, value in body.items() if name != "stream_options"})


@breaks("serve.usage", "prompt tokens of a chat")
def counts_a_token_less(body, forward):
    if body.get("stream"):
        return forward(body)
    answer = json.loads(forward(body)[2])
    answer["usage"]["prompt_tokens"] -= 1
    answer["usage"]["total_tokens"] -= 1
    return as_json(answer)


@breaks("serve.concurrent", "sent in turn")
def caches_by_the_prompts_start(body, forward):
    if "messages" not in body:
        return forward(body)
    return forward(body | {"messages": STATE.setdefault(str(body["messages"])[:120], body["messages"])})


@breaks("serve.concurrent", "sent together")
def shares_its_limit(body, forward):
    STATE["limit"] = body["max_tokens"]
    time.sleep(0.05)
    return forward(body | {"max_tokens": STATE["limit"]})
