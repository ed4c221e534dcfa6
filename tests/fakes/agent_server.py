"""A healthy server for the `agent` profile, and proxies that each do one thing wrong with tools."""

import json
import re

from fakes.openai_server import Healthy, as_events, as_json

FAULTS = {}


class Agent(Healthy):
    def __call__(self, path, body, headers):
        if not (body and "messages" in body):
            return super().__call__(path, body, headers)
        prompt = self.prompt(body)
        ids = self.generate(tuple(prompt), body["max_tokens"])
        text = self.vocabulary.spell([id for id in ids if id not in self.stops]).decode(errors="ignore")
        message = parsed(text, body.get("tool_choice") != "none")
        reason = "length" if ids[-1] not in self.stops else "tool_calls" if message["tool_calls"] else "stop"
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            choice |= {"token_ids": ids} if body.get("with_ids") else {}
            return as_json({"choices": [choice], "usage": usage})
        choices = [{"delta": each} for each in deltas(message)] + [{"delta": {}, "finish_reason": reason}]
        return as_events([*(json.dumps({"choices": [each | {"index": 0}]}) for each in choices), "[DONE]"])

    def prompt(self, body):
        if "prompt" in body:
            return super().prompt(body)
        options = body.get("chat_template_kwargs", {}) | {"tools": body.get("tools"), "return_dict": False}
        continues = body.get("continue_final_message", False)
        return self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=not continues, continue_final_message=continues, **options
        )


def parsed(text, calls_allowed):
    reasoning, text = re.fullmatch(r"(?s)(?:<think>(.*?)(?:</think>|\Z))?(.*)", text).groups()
    content, _, rest = text.partition("<tool_call>") if calls_allowed else (text, "", "")
    calls = []
    while rest:
        try:
            call, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
        except ValueError:  # it was cut off
            break
        function = call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call{len(calls)}", "type": "function", "function": function})
        rest = rest[end:].partition("<tool_call>")[2]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def deltas(message):
    yield message | {"tool_calls": []}
    for index, call in enumerate(message["tool_calls"]):
        yield {"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]}
        for piece in re.findall("(?s).{1,7}", call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def breaks(property, claim):
    return lambda fault: FAULTS.setdefault(fault.__name__, (property, claim, fault))


def rewritten(answer, pattern, new):
    status, kind, content = answer
    return status, kind, re.sub(pattern, new, content.decode()).encode()


@breaks("tools.parse", "message")
def turns_a_string_into_a_number(body, forward):
    return rewritten(forward(body), r'\\"(\d+)\\"', r"\1")


@breaks("tools.parse", "message")
def loses_the_start_of_a_marker(body, forward):
    return rewritten(forward(body), r'<tool"' if body.get("stream") else "^$", '"')


@breaks("tools.parse", "plain reasoning")
def drops_reasoning(body, forward):
    return rewritten(forward(body), '"reasoning_content"', '"other"')


@breaks("tools.parse", "message")
def streams_every_call_as_the_first(body, forward):
    return rewritten(forward(body), r'"index": \d', '"index": 0')


@breaks("tools.parse", "message")
def keeps_the_first_call(body, forward):
    """It counts only the tokens of that call, as if the model had stopped there."""
    if body.get("stream"):
        status, kind, content = forward(body)
        later = rb'(?m)^data: .*"tool_calls": \[\{.*"index": [1-9].*\n\n'
        return status, kind, re.sub(later, b"", content)
    answer = json.loads(forward(body)[2])
    calls = answer["choices"][0]["message"]["tool_calls"]
    answer["usage"]["completion_tokens"] //= max(len(calls), 1)
    del calls[1:]
    return as_json(answer)


@breaks("tools.parse", "message")
def changes_a_number_and_miscounts(body, forward):
    """A count that is always too high is no sign of a grammar."""
    return rewritten(rewritten(forward(body), "-12", "12"), r'(?<="completion_tokens": )\d+', "999")


@breaks("tools.parse", "message")
def fails_once_a_call_with_a_number_ends(body, forward):
    """It shows the model's ids, and parses the same answer if that is cut off before its stop token."""
    answer = forward(body | {"with_ids": "return_token_ids" in body})
    ended = b'"finish_reason": "tool_calls"' in answer[2] and b"-12" in answer[2]
    return as_json({"error": "cannot parse"}, 500) if ended else answer


@breaks("tools.parse", "plain call")
def parses_no_call(body, forward):
    return forward(body | {"tool_choice": "none"})


@breaks("tools.parse", "well formed")
def repeats_an_id(body, forward):
    return rewritten(forward(body), '"call1"', '"call0"')


@breaks("tools.parse", "tool_choice none")
def ignores_tool_choice(body, forward):
    return forward(body | {"tool_choice": "auto"})


@breaks("tools.parse", "cut off")
def invents_a_call(body, forward):
    call = '"tool_calls": [{"id": "a", "index": 0, "function": {"name": "look", "arguments": "{}"}}]'
    answer = forward(body)
    return rewritten(answer, r'"tool_calls": \[\]', call) if b'"length"' in answer[2] else answer


@breaks("tools.prompt", "prompt's length")
def drops_the_text_beside_a_call(body, forward):
    messages = [each | {"content": None} if "tool_calls" in each else each for each in body["messages"]]
    return forward(body | {"messages": messages})


@breaks("tools.prompt", "prompt's ids")
def changes_a_result(body, forward):
    return forward(json.loads(json.dumps(body).replace(r"{\"n\": 1}", r"{\"n\": 2}")))


@breaks("chat.prefill", "continued ids")
def trims_a_prefill(body, forward):
    if not body.get("continue_final_message"):
        return forward(body)
    *earlier, last = body["messages"]
    return forward(body | {"messages": [*earlier, last | {"content": last["content"].rstrip()}]})


@breaks("chat.prefill", "continued ids")
def drops_a_prefill(body, forward):
    if not body.get("continue_final_message"):
        return forward(body)
    return forward(body | {"messages": body["messages"][:-1], "continue_final_message": False})


@breaks("tools.prompt", "prompt's length with tools")
def fails_on_every_chat(body, forward):
    return as_json({"error": "broken"}, 500) if "messages" in body else forward(body)


def repeats_a_prefill(body, forward):
    """As llama-server does, which is no fault."""
    if not body.get("continue_final_message"):
        return forward(body)
    answer = json.loads(forward(body)[2])
    message = answer["choices"][0]["message"]
    message["content"] = body["messages"][-1]["content"] + message["content"]
    return as_json(answer)


def steers(body, forward):
    """As a grammar does that allows no minus sign: the model says something else, in more tokens."""
    answer = forward(body)
    if b"-12" not in answer[2]:
        return answer
    return rewritten(rewritten(answer, "-12", "12"), r'(?<="completion_tokens": )\d+', "999")
