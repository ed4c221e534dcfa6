"""How a script reads each protocol's response, in a few plain expressions."""

from dataclasses import dataclass

from llm_conformance.harness.repro.code import globals_used

PARSE_ARGUMENTS = """\
for call in calls:
    with contextlib.suppress(ValueError):
        call["arguments"] = json.loads(call["arguments"])"""
SEND = "SEND"  # in a step, the expression that sends the request
JSON_EVENTS = 'events = [json.loads(data) for data in re.findall(r"(?m)^data: ?({.*)", SEND.read().decode())]'
LOGPROBS = (
    '[entry | {"bytes": entry.get("bytes"), "top": {top.get("token"): top.get("logprob") for top in '
    '(entry.get("top_logprobs") or [])[::-1]}}\n          for entry in ENTRIES]'
)
COMPLETION_LOGPROBS = (
    '[{"token": token, "logprob": logprob, "top": top or {}} for choice in CHOICES\n'
    '          for token, logprob, top in zip(*((choice.get("logprobs") or {}).get(key) or [] '
    'for key in ("tokens", "token_logprobs", "top_logprobs")))]'
)
# llama-server's completions have the form of chat completions.
OTHER_FORM = LOGPROBS.replace("entry | {", 'entry | {"is_in_other_form": True, ').replace(
    "ENTRIES", '(choice.get("logprobs") or {}).get("content") or []'
)


@dataclass(frozen=True)
class Reading:
    steps: dict[str, str]  # the line that defines each variable, from those before it
    fields: dict[str, str]  # an expression for each field of the client's reply

    def lines_for(self, expression: str, send: str) -> list[str]:
        """The lines that define the variables that the expression uses, directly or not."""
        lines: list[str] = []
        for name, line in reversed(self.steps.items()):
            if name in globals_used("\n".join([f"({expression})", *lines])):
                lines.insert(0, line)
        if len([line for line in lines if SEND in line]) > 1:  # the request must be sent only once
            others = [line for line in lines if line != self.steps["response"]]
            lines = [
                self.steps["response"],
                *(line.replace(f"json.load({SEND})", "response") for line in others),
            ]
        lines = [line.replace(SEND, send) for line in lines]
        return [*lines, PARSE_ARGUMENTS] if ': call["arguments"]' in expression else lines


def reading_for(protocol: str, stream: bool, arguments_are_json: bool) -> Reading:
    if protocol in ("chat", "completions"):
        reading = _chunks(protocol == "chat") if stream else _choice(protocol == "chat")
    else:
        reading = _responses(stream) if protocol == "responses" else _messages(stream)
    arguments = 'json.loads(call["arguments"])' if arguments_are_json else 'call["arguments"]'
    parsed_calls = f'[{{"name": call["name"], "arguments": {arguments}}} for call in calls]'
    calls = {"calls": "calls", "parsed_calls": parsed_calls} if protocol != "completions" else {}
    defaults = dict.fromkeys(("calls", "parsed_calls", "logprobs", "logprob_entries"), "[]") | {
        "reasoning": '""',
        "choices": "1",
    }
    fields = defaults | {"refused": "None", "stop_string": "None"} | calls | reading.fields
    if protocol in ("chat", "responses"):
        fields["logprobs"] = LOGPROBS.replace("ENTRIES", fields["logprob_entries"])
    return Reading(reading.steps, fields)


def _choice(chat: bool) -> Reading:
    steps = {
        "response": "response = json.load(SEND)",
        "usage": 'usage = json.load(SEND).get("usage")',
        "choice": 'choice = json.load(SEND)["choices"][0]',
        "pieces": 'pieces = choice["message"].get("tool_calls") or []',
        "calls": 'calls = [call["function"] for call in choice["message"].get("tool_calls") or []]',
    }
    fields = {
        "finish_reason": 'choice.get("finish_reason")',
        "usage": "usage",
        "choices": 'len(response["choices"])',
    }
    if not chat:
        return Reading(
            steps,
            fields
            | {
                "text": 'choice["text"]',
                "logprob_entries": '(choice.get("logprobs") or {}).get("tokens") or []',
                "logprobs": (
                    f"{COMPLETION_LOGPROBS.replace('CHOICES', '[choice]')}\n          or {OTHER_FORM}"
                ),
            },
        )
    message = 'choice["message"]'
    fields |= {
        "text": f'({message}.get("content") or "")',
        "reasoning": f'({message}.get("reasoning_content") or {message}.get("reasoning") or "")',
        "logprob_entries": '(choice.get("logprobs") or {}).get("content") or []',
    }
    return Reading(steps, fields)


def _chunks(chat: bool) -> Reading:
    steps = {
        "events": 'events = re.findall(r"(?m)^data: ?(.*?)\\r?$", SEND.read().decode())',
        "chunks": 'chunks = [json.loads(event) for event in events if event.startswith("{")]',
        "choices": 'choices = [choice for event in events if event.startswith("{") '
        'for choice in json.loads(event).get("choices") or []]',
        "reasons": 'reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]',
        "pieces": 'pieces = [piece for choice in choices for piece in choice["delta"].get("tool_calls") or '
        "[]]",
        "calls": 'calls = [{key: "".join((p.get("function") or {}).get(key) or "" for p in pieces '
        'if p.get("index") == index)\n'
        '          for key in ("name", "arguments")} '
        'for index in dict.fromkeys(p.get("index") for p in pieces)]',
    }
    fields = {
        "finish_reason": "reasons[-1] if reasons else None",
        "usage": 'next((chunk["usage"] for chunk in chunks[::-1] if chunk.get("usage")), None)',
    }
    if not chat:
        text = '"".join(choice.get("text", "") for choice in choices)'
        tokens = (
            '[token for choice in choices for token in (choice.get("logprobs") or {}).get("tokens") or []]'
        )
        logprobs = COMPLETION_LOGPROBS.replace("CHOICES", "choices")
        return Reading(steps, fields | {"text": text, "logprobs": logprobs, "logprob_entries": tokens})
    delta = 'choice["delta"]'
    entries = '[entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or []]'
    fields |= {
        "text": f'"".join({delta}.get("content") or "" for choice in choices)',
        "reasoning": f'"".join({delta}.get("reasoning_content") or {delta}.get("reasoning") or "" for '
        "choice in choices)",
        "logprob_entries": entries,
    }
    return Reading(steps, fields)


def _responses(stream: bool) -> Reading:
    steps = {"response": "response = json.load(SEND)", "items": 'items = response["output"]'}
    steps["parts"] = (
        'parts = [part for item in items if item["type"] == "message" for part in item["content"]]'
    )
    text = '"".join(part.get("text", "") for part in parts)'
    if stream:
        steps = {
            "events": JSON_EVENTS,
            "response": 'response = [event["response"] for event in events if "response" in event][-1]',
            "items": 'items = [event["item"] for event in events if event["type"] == '
            '"response.output_item.done"]',
            "parts": 'parts = [event for event in events if event["type"] == "response.output_text.delta"]',
        }
        text = '"".join(part["delta"] for part in parts)'
    steps["calls"] = 'calls = [item for item in items if item["type"] == "function_call"]'
    steps["usage"] = 'usage = response.get("usage") or {}'
    fields = {
        "text": text,
        "reasoning": '"".join(part["text"] for item in items if item["type"] == "reasoning" '
        'for part in item.get("content") or item["summary"])',
        "finish_reason": '"length" if response["status"] == "incomplete" else "tool_calls" if calls else '
        '"stop"',
        "usage": '{"prompt_tokens": usage.get("input_tokens"), "completion_tokens": '
        'usage.get("output_tokens"), '
        '"total_tokens": usage.get("total_tokens")}',
        "logprob_entries": '[entry for part in parts for entry in part.get("logprobs") or []]',
    }
    return Reading(steps, fields)


def _messages(stream: bool) -> Reading:
    steps = {
        "message": "message = json.load(SEND)",
        "usage": 'usage = message["usage"]',
        "blocks": 'blocks = message["content"] or []',
        "calls": 'calls = [{"name": block["name"], "arguments": json.dumps(block["input"])} '
        'for block in blocks if block["type"] == "tool_use"]',
    }
    if stream:
        steps = {
            "events": JSON_EVENTS,
            "message": 'message = [event["delta"] for event in events if event["type"] == '
            '"message_delta"][-1]',
            "usage": 'usage = {name: count for event in events for name, count in (event.get("message", '
            'event).get("usage") or {}).items()}',
            "blocks": 'blocks = [event["delta"] | {"index": event["index"]} for event in events if '
            'event["type"] == "content_block_delta"]',
            "calls": 'calls = [{"name": event["content_block"]["name"],\n'
            '          "arguments": "".join(block.get("partial_json", "") for block in blocks if '
            'block["index"] == event["index"]) or "{}"}\n'
            '         for event in events if event.get("content_block", {}).get("type") == "tool_use"]',
        }
    steps["prompt"] = (
        'prompt = sum(count or 0 for name, count in usage.items() if name.endswith("input_tokens"))'
    )
    fields = {
        "text": '"".join(block.get("text") or "" for block in blocks)',
        "reasoning": '"".join(block.get("thinking") or "" for block in blocks)',
        "finish_reason": '{"max_tokens": "length", "tool_use": "tool_calls"}.get(message["stop_reason"], '
        '"stop")',
        "stop_string": 'message.get("stop_sequence") if message["stop_reason"] == "stop_sequence" else None',
        "usage": '{"prompt_tokens": prompt, "completion_tokens": usage["output_tokens"], '
        '"total_tokens": prompt + usage["output_tokens"]}',
    }
    return Reading(steps, fields)
