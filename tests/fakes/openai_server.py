"""A correct OpenAI-protocol server that runs a model greedily in transformers."""

import codecs
import collections
import contextlib
import http.server
import json
import threading

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_conformance.adapters.shared.sessions import reusable_prefix_length
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.vocabulary import vocabulary_of


@contextlib.contextmanager
def serve_locally(respond, status_for_invalid_json=400):
    """Yields the URL of a local server. `respond(path, body, headers)` returns (status, type, content)."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                body = json.loads(sent or "null")
            except ValueError:
                status, content_type, content = json_response({}, status_for_invalid_json)
            else:
                status, content_type, content = respond(self.path, body, self.headers)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", content_type)
                self.end_headers()
                self.wfile.writelines([content] if isinstance(content, bytes) else content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def json_response(value, status=200):
    return status, "application/json", json.dumps(value).encode()


def event_stream_response(chunks):
    return 200, "text/event-stream", "".join(f"data: {chunk}\n\n" for chunk in chunks).encode()


class CorrectServer:
    def __init__(self, folder):
        torch.set_num_threads(1)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.vocabulary = vocabulary_of(resolve_model_argument(str(folder)))
        self.stop_ids = torch.tensor(self.model.generation_config.eos_token_id).flatten().tolist()
        self.generated, self.lock = {}, threading.Lock()
        self.prompts = collections.deque(maxlen=8)

    def __call__(self, path, body, headers):
        if body is None:
            return json_response({"data": [{"id": "scripted"}]})
        if not path.endswith("completions"):
            return json_response({}, 404)
        if '"image_url"' in json.dumps(body):
            return json_response({"error": "this model takes only text"}, 400)
        body = {"max_tokens": body.get("max_completion_tokens")} | body
        prompt = self.prompt_ids(body)
        pieces, reason = self.complete(prompt, body["max_tokens"], body.get("stop", []))
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        usage = counts | {"total_tokens": sum(counts.values())}
        shared = max((reusable_prefix_length(earlier, prompt) for earlier in list(self.prompts)), default=0)
        usage["prompt_tokens_details"] = {"cached_tokens": shared}
        self.prompts.append(prompt)

        def choice(field, text, reason=None):
            fields = {field: {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
            kind = "chat.completion.chunk" if field == "delta" and "messages" in body else "completion"
            return {"id": "one", "object": kind, "choices": [{"index": 0, "finish_reason": reason, **fields}]}

        if not body.get("stream"):
            return json_response(choice("message", "".join(pieces), reason) | {"usage": usage})
        chunks = [*(choice("delta", piece) for piece in pieces), choice("delta", "", reason)]
        if "stream_options" in body:
            chunks.append({"id": "one", "choices": [], "usage": usage})
        return event_stream_response([*map(json.dumps, chunks), "[DONE]"])

    def prompt_ids(self, body):
        if "prompt" in body:
            return self.tokenizer.encode(body["prompt"])
        messages = [
            message | {"content": "".join(part["text"] for part in message["content"])}
            if isinstance(message["content"], list)
            else message
            for message in body["messages"]
        ]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def complete(self, prompt, limit, stop):
        """Returns the text of each token, and the finish_reason."""
        stop_strings = [stop] if isinstance(stop, str) else stop
        decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), []
        for id in self.generate(tuple(prompt), limit):
            is_stop_token = id in self.stop_ids
            is_special = id in self.vocabulary.added and self.vocabulary.added[id].special
            pieces.append(
                decoder.decode(b"" if is_special else self.vocabulary.to_bytes([id]), final=is_stop_token)
            )
            text = "".join(pieces)
            matches = [text.index(string) for string in stop_strings if string in text]
            if matches:
                return [text[: min(matches)], *[""] * (len(pieces) - 1)], "stop"
            if is_stop_token:
                return pieces, "stop"
        return pieces, "length"

    def generate(self, prompt, limit):
        """Tests send the same requests many times, so the output is cached."""
        with self.lock, torch.inference_mode():
            generated, cache = self.generated.setdefault(prompt, []), None
            while len(generated) < limit and not set(generated) & set(self.stop_ids):
                ids = torch.tensor([generated[-1:] if cache else [*prompt, *generated]])
                output = self.model(ids, past_key_values=cache, logits_to_keep=1)
                generated.append(int(output.logits.argmax()))
                cache = output.past_key_values
            return generated[:limit]
