"""A correct gateway that offers Responses and Messages in front of a chat server."""

import json

from fakes.openai_server import json_response

SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "top_logprobs", "parallel_tool_calls")


def gateway(chat_server):
    def respond(path, body, headers):
        name = path.rpartition("/")[2]
        if name not in TRANSLATORS:
            return chat_server(path, body, headers)
        if "previous_response_id" in body or any(
            "name" not in tool or tool.get("type", "function") != "function" for tool in body.get("tools", [])
        ):
            return json_response({"error": "unsupported"}, 400)
        to_chat, from_chat, events_of = TRANSLATORS[name]
        request = to_chat(body) | {key: body[key] for key in SAMPLING_FIELDS if key in body}
        status, content_type, content = chat_server("/v1/chat/completions", request, headers)
        if status != 200:
            return status, content_type, content
        response = from_chat(json.loads(content), request, chat_server)
        if not body.get("stream"):
            return json_response(response)
        events = "".join(
            f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events_of(response)
        )
        return 200, "text/event-stream", events.encode()

    return respond


def joined(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def tool_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def responses_to_chat(body):
    messages = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    for item in body["input"]:
        if item["type"] == "function_call_output":
            messages.append({"role": "tool", "content": joined(item["output"])})
        elif item.get("role", "assistant") != "assistant":
            messages.append({"role": item["role"], "content": joined(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            if item["type"] == "function_call":
                call = tool_call(item["call_id"], item["name"], item["arguments"])
                messages[-1].setdefault("tool_calls", []).append(call)
            else:
                messages[-1]["content" if item["type"] == "message" else "reasoning_content"] = joined(
                    item["content"]
                )
    request = {"messages": messages, "max_tokens": body["max_output_tokens"]}
    if "tools" in body:
        functions = [{key: value for key, value in tool.items() if key != "type"} for tool in body["tools"]]
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    if choice := body.get("tool_choice"):
        request["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
    if format := body.get("text", {}).get("format"):
        request["response_format"] = {"json_schema": format}
    return request | ({"logprobs": True} if "include" in body else {})


def responses_from_chat(response, *_):
    [choice], usage, items = response["choices"], response["usage"], []
    message = choice["message"]
    if message.get("reasoning_content"):
        thought = {"type": "reasoning_text", "text": message["reasoning_content"]}
        items.append({"type": "reasoning", "summary": [], "content": [thought]})
    logprobs = choice.get("logprobs", {}).get("content", [])
    part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": logprobs}
    items.append({"type": "message", "role": "assistant", "content": [part]})
    items += [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", [])
    ]
    counts = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    return {
        "id": "resp_1",
        "status": "incomplete" if choice["finish_reason"] == "length" else "completed",
        "output": [item | {"id": f"item_{index}"} for index, item in enumerate(items)],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def responses_events(response):
    events = [{"type": "response.created", "response": response | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        empty = item | ({"content": []} if item["type"] == "message" else {})
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty})
        for part in item["content"] if item["type"] == "message" else []:
            events.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
            events.append(
                {
                    "type": "response.output_text.delta",
                    **place,
                    "delta": part["text"],
                    "logprobs": part["logprobs"],
                }
            )
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{response['status']}", "response": response})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def messages_to_chat(body):
    messages = [{"role": "system", "content": joined(body["system"])}] if "system" in body else []
    for turn in body["messages"]:
        blocks = (
            [{"type": "text", "text": turn["content"]}]
            if isinstance(turn["content"], str)
            else turn["content"]
        )
        by_type = {
            name: [block for block in blocks if block["type"] == name]
            for name in ("text", "thinking", "tool_use", "tool_result")
        }
        messages += [
            {"role": "tool", "content": joined(block["content"])} for block in by_type["tool_result"]
        ]
        if by_type["text"] or not by_type["tool_result"]:
            messages.append({"role": turn["role"], "content": joined(by_type["text"])})
        for block in by_type["thinking"]:
            messages[-1]["reasoning_content"] = block["thinking"]
        for block in by_type["tool_use"]:
            messages[-1].setdefault("tool_calls", []).append(
                tool_call(block["id"], block["name"], block["input"])
            )
    request = {"messages": messages, "max_tokens": body["max_tokens"], "stop": body.get("stop_sequences", [])}
    if "tools" in body:
        functions = [
            {key.replace("input_schema", "parameters"): value for key, value in tool.items()}
            for tool in body["tools"]
        ]
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    if choice := body.get("tool_choice"):
        request["tool_choice"] = {"any": "required", "tool": {"function": choice}}.get(
            choice["type"], choice["type"]
        )
        request["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    if config := body.get("output_config"):
        request["response_format"] = {"json_schema": config["format"]}
    return request


def messages_from_chat(response, request, chat_server):
    [choice], usage = response["choices"], response["usage"]
    message, stop = choice["message"], None
    blocks = [
        {"type": "thinking", "thinking": message.get("reasoning_content") or ""},
        {"type": "text", "text": message["content"]},
    ]
    for call in message.get("tool_calls", []):
        function = call["function"]
        blocks.append(
            {
                "type": "tool_use",
                "id": call["id"],
                "name": function["name"],
                "input": json.loads(function["arguments"]),
            }
        )
    if request["stop"] and choice["finish_reason"] == "stop":
        unstopped = json.loads(chat_server("/v1/chat/completions", request | {"stop": []}, {})[2])
        rest = unstopped["choices"][0]["message"]["content"].removeprefix(message["content"])
        stop = next(filter(rest.startswith, request["stop"]), None)
    reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}[choice["finish_reason"]]
    return {
        **{"id": "msg_1", "type": "message", "role": "assistant", "content": blocks},
        **{"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop},
        "usage": {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]},
    }


def messages_events(message):
    events = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(message["content"]):
        key = "input" if block["type"] == "tool_use" else block["type"]
        delta = {"type": f"{key}_delta", key: block[key]}
        if key == "input":
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
        events += [
            {
                "type": "content_block_start",
                "index": index,
                "content_block": block | {key: type(block[key])()},
            },
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    return [
        *events,
        {"type": "message_delta", "delta": ending, "usage": message["usage"]},
        {"type": "message_stop"},
    ]


TRANSLATORS = {
    "responses": (responses_to_chat, responses_from_chat, responses_events),
    "messages": (messages_to_chat, messages_from_chat, messages_events),
}
