"""A correct chat server that also samples, reports log probabilities, and upholds schemas and tool choice."""

import json

import jsonschema
import numpy
import torch

from fakes.agent_server import AgentServer
from fakes.openai_server import CorrectServer, event_stream_response, json_response


class FullServer(AgentServer):
    """It has no grammar. It refuses a request if the model's output turns out to disobey it."""

    def __call__(self, path, body, headers):
        if not body:
            return super().__call__(path, body, headers)
        body = {"max_tokens": body.get("max_completion_tokens")} | body
        if body.get("top_p") and ("messages" in body or not body.get("logprobs")):
            return self.sampled_response(body)
        if "logprobs" in body and "tools" not in body:
            return self.sampled_response(body) if "messages" in body else json_response({}, 400)
        respond = (
            super().__call__
            if body.keys() & {"tools", "response_format"}
            else CorrectServer.__call__.__get__(self)
        )
        if body.keys() & {"response_format", "tool_choice", "parallel_tool_calls", "tools"}:
            status, _, content = respond(path, body | {"stream": False}, headers)
            if status == 200 and not obeys(body, json.loads(content)["choices"][0]["message"]):
                return json_response({"error": "the output disobeys the request"}, 422)
        return respond(path, body, headers)

    def sampled_response(self, body):
        random, prompt = numpy.random.default_rng(body.get("seed")), self.prompt_ids(body)
        samples = [self.sample(prompt, body, random) for _ in range(body.get("n", 1))]
        choices = []
        for index, entries in enumerate(samples):
            text = b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace")
            message = {"role": "assistant", "content": text}
            choice = {
                "index": index,
                "text": text,
                "message": message,
                "delta": message,
                "finish_reason": "length",
            }
            choices.append(choice | ({"logprobs": {"content": entries}} if body.get("logprobs") else {}))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": sum(map(len, samples))}
        response = {"choices": choices, "usage": usage}
        return (
            event_stream_response([json.dumps(response), "[DONE]"])
            if body.get("stream")
            else json_response(response)
        )

    def sample(self, prompt, body, random):
        ids, entries, cache = [], [], None
        with self.lock, torch.inference_mode():
            for _ in range(body["max_tokens"]):
                output = self.model(
                    torch.tensor([ids[-1:] or prompt]), past_key_values=cache, logits_to_keep=1
                )
                logprobs, cache = (
                    output.logits.flatten().double().log_softmax(0).numpy(),
                    output.past_key_values,
                )
                ids.append(choose(logprobs.copy(), ids, body, random))
                top = [
                    self.entry(id, logprobs) for id in numpy.argsort(-logprobs)[: body.get("top_logprobs", 0)]
                ]
                entries.append(self.entry(ids[-1], logprobs) | {"top_logprobs": top})
        return entries

    def entry(self, id, logprobs):
        content = self.vocabulary.to_bytes([int(id)])
        return {"token": content.decode(errors="replace"), "logprob": logprobs[id], "bytes": list(content)}


def choose(scores, earlier, body, random):
    for id in set(earlier):
        scores[id] -= body.get("presence_penalty", 0) + body.get("frequency_penalty", 0) * earlier.count(id)
    for id, bias in body.get("logit_bias", {}).items():
        scores[int(id)] += bias
    order = numpy.argsort(-scores)[: body.get("top_k", 40) if body.get("temperature", 1) else 1]
    weights = numpy.exp((scores[order] - scores.max()) / (body.get("temperature") or 1))
    weights *= (weights.cumsum() - weights < body.get("top_p", 1) * weights.sum()) & (
        weights >= body.get("min_p", 0)
    )
    return int(random.choice(order, p=weights / weights.sum()))


def obeys(body, message):
    calls, choice = [call["function"] for call in message["tool_calls"]], body.get("tool_choice")
    texts_and_schemas = [
        (call["arguments"], tool["function"]["parameters"])
        for call in calls
        for tool in body["tools"]
        if tool["function"].get("strict")
    ]
    if format := body.get("response_format"):
        texts_and_schemas.append((message["content"], format.get("json_schema", {}).get("schema", {})))
    try:
        for text, schema in texts_and_schemas:
            jsonschema.Draft202012Validator(schema).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError):
        return False
    if isinstance(choice, dict):
        return {call["name"] for call in calls} == {choice["function"]["name"]}
    return bool(calls or choice != "required") and (len(calls) < 2 or body.get("parallel_tool_calls", True))
