"""mlx-lm's server, on threads of the worker: a process would take seconds to start for each session."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import letters_of
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.sessions import next_prompt

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        Answer,
        Session,
    )


def start_engine(model: Module, flags: list[str]) -> Any:
    """What `mlx_lm.server` starts, but on a loaded model, and with one character to a token."""
    import copy
    from unittest.mock import patch

    import mlx.core as mx
    import mlx_lm.server
    from mlx_lm.server import LRUPromptCache, ResponseGenerator

    tokenizer = letters_of(model)
    rounded = copy.deepcopy(model).apply(lambda weight: mx.round(weight * 32) / 32)  # a draft that can err
    models = {"main": model, "rounded": rounded}
    mx.eval(models)

    def load(name: str, return_config: bool = False, **_: Any) -> tuple[Any, ...]:
        return (models[name], tokenizer, {}) if return_config else (models[name], tokenizer)

    mlx_lm.server.load = load
    with patch("sys.argv", ["", "--model=main", *flags]), patch("mlx_lm.server.run") as run:
        mlx_lm.server.main()
    provider = run.call_args.args[2]
    return ResponseGenerator(provider, LRUPromptCache(provider.cli_args.prompt_cache_size))


def post(engine: Any, body: dict[str, Any]) -> Any:
    """The reply, or None as soon as the generation thread is dead: the server notices a second later."""
    import http.client
    import json
    import socket
    from multiprocessing.pool import ThreadPool

    import mlx_lm.server

    client = http.client.HTTPConnection("localhost")
    client.sock, far_end = socket.socketpair()
    client.request("POST", "/v1/completions", json.dumps(body))
    with far_end, ThreadPool(1) as pool:  # an error has no length, and ends when the socket closes
        handled = pool.apply_async(mlx_lm.server.APIHandler, (engine, far_end, ("client", 0), None))
        while not handled.ready() and engine._generation_thread.is_alive():
            handled.wait(0.005)
    return handled.get() and json.load(client.getresponse()) if handled.ready() else None


def answer_in(reply: dict[str, Any], model: Module, calls: list[Any]) -> Answer:
    steps = [step["top_logprobs"] for step in reply["choices"][0]["logprobs"]["content"]]
    tokens = [max(step, key=lambda entry: entry["logprob"])["id"] for step in steps]
    logits = [sorted(entry["logprob"] for entry in step) for step in steps]
    reused = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    drafts = sum(call.args[0] is not model for call in calls)
    return {"tokens": tokens, "logits": logits, "reused": reused, "passes": drafts}


@operation(
    roles.Twin.reuse,
    calls="POST /v1/completions of mlx_lm.server",
    options={"--prefill-step-size": [3, 1], "--draft-model": ["rounded"]},
    # A request with a seed is served alone, by other code than the batched ones.
    sampling={"seed": [0], "repetition_penalty": [1.5]},
    effects=["--draft-model", "repetition_penalty"],
)
def server(model: Module, session: Session, cold: bool = False) -> list[Answer]:
    from unittest.mock import patch

    spy = patch.object(type(model), "__call__", autospec=True, side_effect=type(model).__call__)
    answers: list[Answer] = []
    options = {"--prompt-cache-size": 0} if cold else session["options"]
    # The server collects garbage as it starts and stops, which takes longer than a session.
    with patch("gc.collect"), patch("logging.exception") as log, spy as calls:
        engine = start_engine(model, [f"{flag}={value}" for flag, value in options.items()])
        try:
            for request in session["requests"]:
                prompt = next_prompt(answers, request)
                body = {"max_tokens": session["generate"], "top_logprobs": 11, **session["sampling"]}
                reply = post(engine, body | {"prompt": "".join(chr(0x10000 + id) for id in prompt)})
                if not reply or "error" in reply:
                    raise ValueError(reply["error"]) if reply else RuntimeError(*log.call_args.args)
                answers.append({"prompt": prompt, **answer_in(reply, model, calls.call_args_list)})
        finally:
            engine._stop = True
            engine.requests.put(None)  # wakes it
            engine.join()
    return answers
