"""A correct server whose "real model" picks words by a hash of its context.

It tests the checks, not a runtime.
"""

import json
import random

from transformers import AutoTokenizer

from fakes.openai_server import event_stream_response, json_response

WORDS = [
    f" {word}" for word in ("name", "type", "word", "count", "items", "zone", "mode", "fast", "slow", "user")
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": '{"word": "a"}'}}


class WordModelServer:
    """Faults are planted by setting attributes. `noise(prompt)` is the size of an error in the logits."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.noise = lambda prompt: 0
        self.penalty, self.context, self.parses_calls = 0, 100_000, True

    def __call__(self, path, body, headers):
        if body is None:
            return json_response({"data": [{"id": "words"}]})
        if not path.endswith("completions"):
            return json_response({}, 404)
        prompt = self.prompt_ids(body)[-self.context :]
        steps = self.generate(prompt, body["max_tokens"])
        pieces, reason, calls = [token for token, _ in steps], "length", []
        text, stop = "".join(pieces), body.get("stop") or []
        if found := [
            text.index(each) for each in ([stop] if isinstance(stop, str) else stop) if each in text
        ]:
            pieces, reason = [text[: min(found)]], "stop"
        if "response_format" in body:
            return json_response({"error": "no grammar"}, 400)
        if "tools" in body and body["max_tokens"] > 16:
            name = (
                body["tool_choice"]["function"]["name"]
                if isinstance(body.get("tool_choice"), dict)
                else "look_up"
            )
            pieces, reason, calls = (
                [""],
                "tool_calls",
                [CALL | {"function": CALL["function"] | {"name": name}}],
            )
            if not self.parses_calls:
                pieces, reason, calls = ['{"name": "look_up", "arguments": {"word": "a"}}'], "stop", []
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(steps)}
        return self.respond(
            body, pieces, reason, calls, steps, counts | {"total_tokens": sum(counts.values())}
        )

    def prompt_ids(self, body):
        if "prompt" in body:
            return self.tokenizer.encode(body["prompt"])
        messages = json.loads(json.dumps(body["messages"]))
        for call in (call["function"] for message in messages for call in message.get("tool_calls", [])):
            call["arguments"] = (
                json.loads(call["arguments"]) if type(call["arguments"]) is str else call["arguments"]
            )
        options = {"tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )

    def generate(self, prompt, limit):
        ids, steps, size = list(prompt), [], self.noise(prompt)
        for _ in range(limit):
            exact, error = random.Random(hash(tuple(ids))), random.Random(len(ids))
            ranked = exact.sample(WORDS, len(WORDS))
            scores = {word: -1.0 - 2 * rank + size * error.gauss() for rank, word in enumerate(ranked)}
            used = [token for token, _ in steps]
            steps.append((max(scores, key=lambda word: scores[word] - self.penalty * (word in used)), scores))
            ids += self.tokenizer.encode(steps[-1][0], add_special_tokens=False)
        return steps

    def respond(self, body, pieces, reason, calls, steps, usage):
        is_chat, count = "messages" in body, body.get("top_logprobs") or int(body.get("logprobs") or 0)
        tops = [dict(sorted(scores.items(), key=lambda item: -item[1])[:count]) for _, scores in steps]
        logprobs = {"tokens": [token for token, _ in steps], "top_logprobs": tops}
        logprobs["token_logprobs"] = [scores[token] for token, scores in steps]
        if is_chat:
            entries = [
                {
                    "token": token,
                    "logprob": scores[token],
                    "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()],
                }
                for (token, scores), top in zip(steps, tops, strict=True)
            ]
            logprobs = {"content": entries}

        def choice(field, text, reason=None, **more):
            fields = {field: {"role": "assistant", "content": text, **more}} if is_chat else {"text": text}
            fields |= {"logprobs": logprobs} if count and field == "message" else {}
            kind = "chat.completion.chunk" if field == "delta" and is_chat else "completion"
            return {"id": "one", "object": kind, "choices": [{"index": 0, "finish_reason": reason, **fields}]}

        with_calls = {"tool_calls": [call | {"index": 0} for call in calls]} if calls else {}
        if not body.get("stream"):
            return json_response(choice("message", "".join(pieces), reason, **with_calls) | {"usage": usage})
        chunks = [*(choice("delta", piece) for piece in pieces), choice("delta", "", reason, **with_calls)]
        if "stream_options" in body:
            chunks.append({"id": "one", "choices": [], "usage": usage})
        return event_stream_response([*map(json.dumps, chunks), "[DONE]"])
