"""A healthy OpenAI-protocol server, which runs a folder's model greedily in transformers."""

import codecs
import collections
import contextlib
import http.server
import json
import threading

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_conformance.adapters.shared.sessions import reusable
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.vocabulary import vocabulary_of


@contextlib.contextmanager
def listening(answer):
    """Yields the address of a server whose `answer(path, body, headers)` is (status, type, content)."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, kind, content = answer(self.path, json.loads(sent or "null"), self.headers)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.writelines([content] if isinstance(content, bytes) else content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def as_json(value, status=200):
    return status, "application/json", json.dumps(value).encode()


def as_events(chunks):
    return 200, "text/event-stream", "".join(f"data: {each}\n\n" for each in chunks).encode()


class Healthy:
    def __init__(self, folder):
        torch.set_num_threads(1)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.vocabulary = vocabulary_of(resolve(str(folder)))
        self.stops = torch.tensor(self.model.generation_config.eos_token_id).flatten().tolist()
        self.said, self.lock = {}, threading.Lock()
        self.prompts = collections.deque(maxlen=8)

    def __call__(self, path, body, headers):
        if body is None:
            return as_json({"data": [{"id": "scripted"}]})
        prompt = self.prompt(body)
        pieces, reason = self.answer(prompt, body["max_tokens"], body.get("stop", []))
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(pieces)}
        usage = counts | {"total_tokens": sum(counts.values())}
        shared = max((reusable(earlier, prompt) for earlier in list(self.prompts)), default=0)
        usage["prompt_tokens_details"] = {"cached_tokens": shared}
        self.prompts.append(prompt)

        def choice(field, text, reason=None):
            said = {field: {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
            return {"id": "one", "choices": [{"index": 0, "finish_reason": reason, **said}]}

        if not body.get("stream"):
            return as_json(choice("message", "".join(pieces), reason) | {"usage": usage})
        chunks = [*(choice("delta", piece) for piece in pieces), choice("delta", "", reason)]
        chunks += [{"id": "one", "choices": [], "usage": usage}] * ("stream_options" in body)
        return as_events([*map(json.dumps, chunks), "[DONE]"])

    def prompt(self, body):
        if "prompt" in body:
            return self.tokenizer.encode(body["prompt"])
        messages = [
            each | {"content": "".join(part["text"] for part in each["content"])}
            if isinstance(each["content"], list)
            else each
            for each in body["messages"]
        ]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def answer(self, prompt, limit, stop):
        """The text of each token, and why there are no more."""
        decoder, pieces = codecs.getincrementaldecoder("utf-8")("replace"), []
        for id in self.generate(tuple(prompt), limit):
            ends = id in self.stops
            pieces.append(decoder.decode(self.vocabulary.pieces.get(id, b""), final=ends))
            text = "".join(pieces)
            cuts = [text.index(each) for each in ([stop] if isinstance(stop, str) else stop) if each in text]
            if cuts:
                return [text[: min(cuts)], *[""] * (len(pieces) - 1)], "stop"
            if ends:
                return pieces, "stop"
        return pieces, "length"

    def generate(self, prompt, limit):
        """Tests send the same requests many times, so what was said is kept."""
        with self.lock, torch.inference_mode():
            said, cache = self.said.setdefault(prompt, []), None
            while len(said) < limit and not set(said) & set(self.stops):
                ids = torch.tensor([said[-1:] if cache else [*prompt, *said]])
                output = self.model(ids, past_key_values=cache, logits_to_keep=1)
                said.append(int(output.logits.argmax()))
                cache = output.past_key_values
            return said[:limit]
