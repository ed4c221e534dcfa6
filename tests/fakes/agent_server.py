"""A correct server for the `agent` profile, and proxies that each inject one fault in tool handling."""

import json
import re

from fakes.openai_server import CorrectServer, event_stream_response, json_response

FAULTS = {}


class AgentServer(CorrectServer):
    def __call__(self, path, body, headers):
        if not (body and path.endswith("/chat/completions")) or '"image_url"' in json.dumps(body):
            return super().__call__(path, body, headers)
        if any(tool["type"] != "function" for tool in body.get("tools", [])):
            return json_response({"error": "unknown tool type"}, 400)
        prompt = self.prompt_ids(body)
        ids = self.generate(tuple(prompt), body["max_tokens"])
        text = self.vocabulary.to_bytes([id for id in ids if id not in self.stop_ids]).decode(errors="ignore")
        message = parse_message(text, body.get("tool_choice") != "none")
        reason = (
            "length" if ids[-1] not in self.stop_ids else "tool_calls" if message["tool_calls"] else "stop"
        )
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            choice |= {"token_ids": ids} if body.get("with_ids") else {}
            return json_response({"choices": [choice], "usage": usage})
        choices = [{"delta": delta} for delta in stream_deltas(message)] + [
            {"delta": {}, "finish_reason": reason}
        ]
        return event_stream_response(
            [
                *(
                    json.dumps(
                        {"id": "one", "object": "chat.completion.chunk", "choices": [choice | {"index": 0}]}
                    )
                    for choice in choices
                ),
                "[DONE]",
            ]
        )

    def prompt_ids(self, body):
        if "prompt" in body:
            return super().prompt_ids(body)
        options = body.get("chat_template_kwargs", {}) | {"tools": body.get("tools"), "return_dict": False}
        continues = body.get("continue_final_message", False)
        return self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=not continues, continue_final_message=continues, **options
        )


def parse_message(text, calls_allowed):
    reasoning, text = re.fullmatch(r"(?s)(?:<think>(.*?)(?:</think>|\Z))?(.*)", text).groups()
    content, _, rest = text.partition("<tool_call>") if calls_allowed else (text, "", "")
    calls = []
    while rest:
        try:
            call, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
        except ValueError:  # the call is truncated
            break
        function = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call{len(calls)}", "type": "function", "function": function})
        rest = rest[end:].partition("<tool_call>")[2]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def stream_deltas(message):
    yield message | {"tool_calls": []}
    for index, call in enumerate(message["tool_calls"]):
        yield {"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]}
        for piece in re.findall("(?s).{1,7}", call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def injects_fault(property, claim):
    return lambda fault: FAULTS.setdefault(fault.__name__, (property, claim, fault))


def regex_replace(response, pattern, new):
    status, content_type, content = response
    return status, content_type, re.sub(pattern, new, content.decode()).encode()


@injects_fault("tools.parse", "message")
def turns_a_string_into_a_number(body, forward):
    return regex_replace(forward(body), r'\\"(\d+)\\"', r"\1")


@injects_fault("tools.parse", "message")
def loses_partial_marker_when_streaming(body, forward):
    return regex_replace(forward(body), r'<tool"' if body.get("stream") else "^$", '"')


@injects_fault("tools.parse", "plain reasoning")
def drops_reasoning(body, forward):
    return regex_replace(forward(body), '"reasoning_content"', '"other"')


@injects_fault("tools.parse", "message")
def streams_every_call_with_index_0(body, forward):
    return regex_replace(forward(body), r'"index": \d', '"index": 0')


@injects_fault("tools.parse", "message")
def keeps_only_the_first_call(body, forward):
    """Also counts only that call's tokens, as if the model had stopped there."""
    if body.get("stream"):
        status, content_type, content = forward(body)
        later = rb'(?m)^data: .*"tool_calls": \[\{.*"index": [1-9].*\n\n'
        return status, content_type, re.sub(later, b"", content)
    response = json.loads(forward(body)[2])
    calls = response["choices"][0]["message"]["tool_calls"]
    response["usage"]["completion_tokens"] //= max(len(calls), 1)
    del calls[1:]
    return json_response(response)


@injects_fault("tools.parse", "message")
def changes_a_number_and_miscounts(body, forward):
    """A token count that is always too high must not be mistaken for constrained decoding."""
    return regex_replace(regex_replace(forward(body), "-12", "12"), r'(?<="completion_tokens": )\d+', "999")


@injects_fault("tools.parse", "message")
def fails_on_a_complete_call_with_a_number(body, forward):
    """Returns the model's token ids, and succeeds if the same output is truncated before its stop token."""
    response = forward(body | {"with_ids": "return_token_ids" in body})
    ended = b'"finish_reason": "tool_calls"' in response[2] and b"-12" in response[2]
    return json_response({"error": "cannot parse"}, 500) if ended else response


@injects_fault("tools.parse", "plain call")
def parses_no_call(body, forward):
    return forward(body | {"tool_choice": "none"})


@injects_fault("tools.parse", "well formed")
def repeats_a_call_id(body, forward):
    return regex_replace(forward(body), '"call1"', '"call0"')


@injects_fault("tools.parse", "tool_choice none")
def ignores_tool_choice(body, forward):
    return forward(body | {"tool_choice": "auto"})


@injects_fault("tools.parse", "cut off")
def invents_a_call(body, forward):
    call = '"tool_calls": [{"id": "a", "index": 0, "function": {"name": "look", "arguments": "{}"}}]'
    response = forward(body)
    return regex_replace(response, r'"tool_calls": \[\]', call) if b'"length"' in response[2] else response


@injects_fault("tools.prompt", "prompt's length")
def drops_content_of_messages_with_calls(body, forward):
    messages = [m | {"content": None} if "tool_calls" in m else m for m in body["messages"]]
    return forward(body | {"messages": messages})


@injects_fault("tools.prompt", "prompt's ids")
def changes_a_tool_result(body, forward):
    return forward(json.loads(json.dumps(body).replace(r"{\"n\": 1}", r"{\"n\": 2}")))


@injects_fault("chat.prefill", "continued ids")
def trims_a_prefill(body, forward):
    if not body.get("continue_final_message"):
        return forward(body)
    *earlier, last = body["messages"]
    return forward(body | {"messages": [*earlier, last | {"content": last["content"].rstrip()}]})


@injects_fault("chat.prefill", "continued ids")
def drops_a_prefill(body, forward):
    if not body.get("continue_final_message"):
        return forward(body)
    return forward(body | {"messages": body["messages"][:-1], "continue_final_message": False})


@injects_fault("tools.prompt", "prompt's length with tools")
def fails_on_every_chat(body, forward):
    return json_response({"error": "broken"}, 500) if "messages" in body else forward(body)


def repeats_a_prefill(body, forward):
    """llama-server does this, and it is not a fault."""
    if not body.get("continue_final_message"):
        return forward(body)
    response = json.loads(forward(body)[2])
    message = response["choices"][0]["message"]
    message["content"] = body["messages"][-1]["content"] + message["content"]
    return json_response(response)


def constrains_output(body, forward):
    """Imitates a grammar that forbids a minus sign: the model generates different text, in more tokens."""
    response = forward(body)
    if b"-12" not in response[2]:
        return response
    return regex_replace(regex_replace(response, "-12", "12"), r'(?<="completion_tokens": )\d+', "999")
