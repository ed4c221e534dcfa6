"""Runs mlx-lm's server on threads in the worker, since a new process per session would take seconds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.mlx_lm.model import one_character_tokenizer
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.shared.sessions import next_prompt

if TYPE_CHECKING:
    from mlx.nn import Module

    from llm_conformance.adapters.values import (
        Answer,
        Session,
    )


def start_engine(model: Module, flags: list[str]) -> Any:
    """Start the same engine as `mlx_lm.server`, but on a loaded model, with one character per token."""
    import copy
    from unittest.mock import patch

    import mlx.core as mx
    import mlx_lm.server
    from mlx_lm.server import LRUPromptCache, ResponseGenerator

    tokenizer = one_character_tokenizer(model)
    models = {"main": model}
    if "--draft-model=rounded" in flags:  # an imperfect draft model
        models["rounded"] = copy.deepcopy(model).apply(lambda weight: mx.round(weight * 32) / 32)
    mx.eval(models)

    def fake_load(name: str, return_config: bool = False, **_: Any) -> tuple[Any, ...]:
        return (models[name], tokenizer, {}) if return_config else (models[name], tokenizer)

    mlx_lm.server.load = fake_load
    with patch("sys.argv", ["", "--model=main", *flags]), patch("mlx_lm.server.run") as run:
        mlx_lm.server.main()
    provider = run.call_args.args[2]
    return ResponseGenerator(provider, LRUPromptCache(provider.cli_args.prompt_cache_size))


def post_completion(engine: Any, body: dict[str, Any]) -> Any:
    """Return the response, or None as soon as the generation thread dies.

    The server itself takes another second to notice that.
    """
    import http.client
    import json
    import socket
    from multiprocessing.pool import ThreadPool

    import mlx_lm.server

    client = http.client.HTTPConnection("localhost")
    client.sock, server_socket = socket.socketpair()
    client.request("POST", "/v1/completions", json.dumps(body))
    with server_socket, ThreadPool(1) as pool:  # an error response ends only when the socket closes
        handling = pool.apply_async(mlx_lm.server.APIHandler, (engine, server_socket, ("client", 0), None))
        while not handling.ready() and engine._generation_thread.is_alive():
            handling.wait(0.02)
    if not handling.ready():
        return None
    handling.get()  # re-raises any exception from the handler
    return json.load(client.getresponse())


def answer_from_reply(reply: dict[str, Any], model: Module, forward_calls: list[Any]) -> Answer:
    steps = [step["top_logprobs"] for step in reply["choices"][0]["logprobs"]["content"]]
    tokens = [max(step, key=lambda entry: entry["logprob"])["id"] for step in steps]
    logits = [sorted(entry["logprob"] for entry in step) for step in steps]
    reused = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    draft_passes = sum(call.args[0] is not model for call in forward_calls)
    return {"tokens": tokens, "logits": logits, "reused": reused, "passes": draft_passes}


@operation(
    roles.Twin.reuse,
    calls="POST /v1/completions of mlx_lm.server",
    options={"--prefill-step-size": [3, 1], "--draft-model": ["rounded"]},
    # A request with a seed is not batched, so it takes a different code path.
    sampling={"seed": [0], "repetition_penalty": [1.5]},
    effects=["--draft-model", "repetition_penalty"],
)
def server(model: Module, session: Session, cold: bool = False) -> list[Answer]:
    from unittest.mock import patch

    spy = patch.object(type(model), "__call__", autospec=True, side_effect=type(model).__call__)
    answers: list[Answer] = []
    options = {"--prompt-cache-size": 0} if cold else session["options"]
    # The server runs gc.collect when it starts and stops, which takes longer than the whole session.
    with patch("gc.collect"), patch("logging.exception") as log, spy as forward_calls:
        engine = start_engine(model, [f"{flag}={value}" for flag, value in options.items()])
        try:
            for request in session["requests"]:
                prompt = next_prompt(answers, request)
                body = {"max_tokens": session["generate"], "top_logprobs": 11, **session["sampling"]}
                reply = post_completion(
                    engine, body | {"prompt": "".join(chr(0x10000 + id) for id in prompt)}
                )
                if not reply:
                    raise RuntimeError(*log.call_args.args)
                if "error" in reply:
                    raise ValueError(reply["error"])
                answers.append(
                    {"prompt": prompt, **answer_from_reply(reply, model, forward_calls.call_args_list)}
                )
        finally:
            engine._stop = True
            engine.requests.put(None)  # wakes the generation thread
            engine.join()
    return answers
