"""llama-server's tokenizer and chat endpoints."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters import roles
from llm_conformance.adapters.files import chat
from llm_conformance.adapters.llama_cpp.server import COMMAND, persistent_connection, serve
from llm_conformance.adapters.llama_cpp.server import post as post_with_http_client
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.served import ServerLoad, server_command

if TYPE_CHECKING:
    from llm_conformance.adapters.values import (
        Conversation,
        Messages,
    )
    from llm_conformance.fixtures.model import Model

TOKENIZER_SERVER_FLAGS = ["-c", "512", "-np", "1", "-t", "1", "--no-warmup"]


@provides(roles.Tokenizer)
def tokenizer_of(model: Model, context: Context) -> Load:
    from llm_conformance.fixtures.conversions.gguf_graft import gguf_with_dummy_weights
    from llm_conformance.fixtures.conversions.gguf_tokenizer import tokenizer_gguf

    if model.gguf:
        gguf, source = (
            gguf_with_dummy_weights(model),
            "your GGUF's metadata, copied unchanged into a model with one dummy layer",
        )
    else:
        gguf, source = tokenizer_gguf(model), "a GGUF that llm-conformance wrote"
    template = (model.conversion or model).chat_template
    flags = list(TOKENIZER_SERVER_FLAGS)
    # The server renders the template at startup, so a template that never finishes would hang it.
    if template and context.call(template_hangs, template=template):
        flags += ["--chat-template", "chatml"]
    arguments = {"program": context.program, "gguf": gguf, "flags": flags}
    note = f"{model.name}: llama.cpp reads the tokenizer from {source}."
    server = server_command(gguf, [*COMMAND, *flags], program=context.program)
    return ServerLoad(serve, arguments, notes=(note,), theirs=True, server=server)


def template_hangs(template: str) -> bool:
    """Whether rendering takes over two seconds of CPU time, measured in a child process."""

    def render_sample_chats() -> None:
        signal.setitimer(signal.ITIMER_PROF, 2)
        for chat_roles in (["user"], ["user", "assistant", "user"], ["system", "user", "assistant", "user"]):
            messages = [{"role": role, "content": "a"} for role in chat_roles]
            with contextlib.suppress(Exception):
                chat.render(Path(), messages, template, {"bos_token": "", "eos_token": ""}, True)

    child = multiprocessing.get_context("fork").Process(target=render_sample_chats)
    child.start()
    child.join()
    return child.exitcode == -signal.SIGPROF


def post(port: int, path: str, body: Any) -> Any:
    """In a sweep, http.client takes as long as the server. It repeats any request that does not succeed."""
    connection, content = persistent_connection("127.0.0.1", port), json.dumps(body)
    if connection.sock:
        request = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Length: {len(content)}\r\n\r\n"
        with contextlib.suppress(ConnectionError, ValueError), connection.sock.makefile("rb") as response:
            connection.sock.sendall((request + content).encode())
            head = b" ".join(iter(lambda: response.readline().strip(), b""))
            if length := re.match(rb"HTTP/1.1 200 .*Content-Length: (\d+)", head):
                return json.loads(response.read(int(length[1])).decode())
        connection.close()
    return post_with_http_client(port, path, body)


@operation(roles.Tokenizer.encode, parses=True, default=True, remote=True)
def tokenize(port: int, text: str) -> list[int]:
    return post(port, "/tokenize", {"content": text})["tokens"]


@operation(roles.Tokenizer.encode, remote=True)
def tokenize_unparsed(port: int, text: str) -> list[int]:
    return post(port, "/tokenize", {"content": text, "parse_special": False})["tokens"]


@operation(roles.Tokenizer.encode, parses=True, adds="declared", remote=True)
def tokenize_as_prompt(port: int, text: str) -> list[int]:
    return post(port, "/tokenize", {"content": text, "add_special": True})["tokens"]


@operation(roles.Tokenizer.decode, default=True, remote=True)
def detokenize(port: int, ids: list[int]) -> str:
    return post(port, "/detokenize", {"tokens": ids})["content"]


@operation(roles.Tokenizer.special_id, calls="POST /tokenize")
def special_id(port: int, name: str) -> int | list[int]:
    ids = tokenize(port, name)
    return ids[0] if len(ids) == 1 else ids


@operation(roles.Tokenizer.stops_on)
def stops_on(port: int, id: int) -> bool:
    request = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[id, 100]]}
    return post(port, "/completion", request)["stop_type"] == "eos"


@operation(roles.Tokenizer.render, omits_bos=True, sets_thinking=True)
def apply_template(port: int, messages: Messages) -> str:
    return post(port, "/apply-template", {"messages": messages})["prompt"]


@operation(roles.Tokenizer.chat, calls="POST /apply-template and /tokenize", sets_thinking=True)
def chat_prompt(port: int, messages: Messages) -> list[int]:
    """The two steps that /v1/chat/completions takes."""
    return tokenize_as_prompt(port, apply_template(port, messages))


@operation(roles.Tokenizer.conversation, omits_bos=True, wire_form=True)
def apply_template_with_tools(port: int, chat: Conversation) -> str:
    request = {"messages": chat["messages"], "tools": chat["tools"], "chat_template_kwargs": chat["switches"]}
    return post(port, "/apply-template", request)["prompt"]


@operation(roles.Tokenizer.prefill, omits_bos=True, sets_thinking=True)
def apply_template_with_prefill(port: int, messages: Messages) -> str:
    """The server rejects a prefill unless thinking is disabled."""
    request = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    return post(port, "/apply-template", request)["prompt"]
