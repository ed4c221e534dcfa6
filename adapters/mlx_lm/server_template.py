"""The template for a session of requests. Its script starts the real mlx_lm.server on a tiny checkpoint.

It cannot be tried in the worker, so it keeps the checkpoint's weights, and the prompts that these gave.
"""

from __future__ import annotations

import builtins
import statistics
from typing import TYPE_CHECKING

from llm_conformance.adapters.mlx_lm import model, serving
from llm_conformance.adapters.protocol import FailedCase, template
from llm_conformance.adapters.shared import templates as shared
from llm_conformance.adapters.shared.templates import Lines
from llm_conformance.fixtures.twins.tokenizer import CHARACTERS, EOS, SPECIAL_TOKENS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from llm_conformance.adapters.values import Answer, Session

THREAD_DIED = "mlx_lm.server generation thread died"
RAISE_ERROR_REPLY = [
    '    if "error" in (reply := json.load(server.getresponse())):',
    '        raise ValueError(reply["error"])',
    "    return reply",
]
ROUNDED_DRAFT = [
    "import shutil",
    "import tempfile",
    "import mlx.core as mx",
    "temporary = tempfile.TemporaryDirectory()",
    'draft = shutil.copytree(model, f"{temporary.name}/draft")  # the same model, with rounded weights',
    'rounded = {name: mx.round(w * 32) / 32 for name, w in mx.load(f"{model}/model.safetensors").items()}',
    'mx.save_safetensors(f"{draft}/model.safetensors", rounded)',
]


def session_outputs(folder: str, session: Session) -> list[Answer]:
    """Runs in the worker."""
    return serving.server(model.load_model(folder), session)


def _client(case: FailedCase) -> Lines:
    settings = {"max_tokens": case.input["generate"], "top_logprobs": 11, **case.input["sampling"]}
    raises_reply = case.raised and case.actual.type == "ValueError"  # as `serving.server` does
    return [
        *(f"import {name}" for name in ("atexit", "json", "socket", "subprocess", "sys", "time")),
        "from http.client import HTTPConnection",
        "",
        "def start_server(*flags):",
        '    with socket.create_server(("127.0.0.1", 0)) as unused:',
        "        port = unused.getsockname()[1]",
        '    command = [sys.executable, "-m", "mlx_lm", "server", f"--model={model}", f"--port={port}"]',
        f"    server = subprocess.Popen([*command, *flags]{', stderr=log' if case.raised else ''})",
        "    atexit.register(server.kill)",
        '    while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):',
        "        time.sleep(0.2)",
        '    return HTTPConnection("127.0.0.1", port, timeout=60)',
        "",
        "def complete(server, prompt):",
        f'    body = {{"prompt": prompt, {case.literal(settings)[1:]}',
        '    server.request("POST", "/v1/completions", json.dumps(body))',
        *(RAISE_ERROR_REPLY if raises_reply else ["    return json.load(server.getresponse())"]),
        "",
    ]


def _raising_from_log(case: FailedCase, requests: Lines) -> Lines:
    """An exception that the server does not handle reaches only its log."""
    name = case.actual.type
    pattern = f"({THREAD_DIED}.*)" if case.actual.message.startswith(THREAD_DIED) else f"{name}: (.*)"
    return [
        "import re",
        "try:",
        *(f'    print(ascii({request}["choices"][0]["text"]))' for request in requests),
        "finally:",
        "    print(logged := Path(log.name).read_text())",
        f'    if error := re.search("{pattern}", logged):',
        f"        raise {name}(error[1])",
    ]


def _compare_completions(case: FailedCase, request: str, cold_request: str) -> Lines:
    rows = case.expected[shared.failing_request(case)]["logits"]
    tolerance = (case.tolerance or 0) * min(map(statistics.pstdev, rows))
    return [
        "import numpy as np",
        f'actual = {request}["choices"][0]',
        f'expected = {cold_request}["choices"][0]  # from a server that has cached nothing',
        'steps = [choice["logprobs"]["content"] for choice in (actual, expected)]',
        'top = [[sorted(token["logprob"] for token in step["top_logprobs"]) for step in s] for s in steps]',
        'print("expected:", ascii(expected["text"]))',
        'print("actual:  ", ascii(actual["text"]))',
        'print("largest log probability difference:", difference := np.abs(np.subtract(*top)).max())',
        f'sys.exit(0 if actual["text"] == expected["text"] and difference <= {tolerance:.1g} else 1)',
    ]


@template(serving.server, claims=["reuse", "reused tokens"], try_in_worker=False)
def repro_script_for_served_session(case: FailedCase) -> Iterator[Lines]:
    exception = getattr(builtins, case.actual.type, None) if case.raised else Exception
    if case.load.function is not model.load_model or not isinstance(exception, type):
        return
    outputs = case.expected
    if case.claim == "reused tokens":
        outputs = case.call(session_outputs, folder=case.load.arguments["folder"], session=case.input)
    outputs = outputs[: shared.failing_request(case) + 1]
    if any(EOS in output["tokens"] for output in outputs):  # only the real server would stop there
        return
    texts = [*CHARACTERS, *SPECIAL_TOKENS.values()]
    prompts = [case.literal("".join(texts[id] for id in output["prompt"])) for output in outputs]
    *earlier, last = requests = [f"complete(server, {prompt})" for prompt in prompts]
    options = dict(case.input["options"])
    drafts = options.pop("--draft-model", None)
    flags = [case.literal(f"{flag}={value}") for flag, value in options.items()]
    lines = [
        "import os",
        "from pathlib import Path",
        'os.environ["MLX_DISABLE_COMPILE"] = "1"  # On a CPU, compiling needs a C++ compiler.',
        f"model = {case.folder}  # a tiny random model, with one token for each character",
        *(ROUNDED_DRAFT if drafts else []),
        *(["import tempfile", "log = tempfile.NamedTemporaryFile()"] if case.raised else []),
        *_client(case),
        "server = " + shared.call("start_server", *flags, 'f"--draft-model={draft}"' if drafts else ""),
    ]
    if case.raised:
        yield lines + _raising_from_log(case, requests)
    elif case.claim == "reuse":
        yield [
            *lines,
            *earlier,
            *_compare_completions(case, last, f"complete(start_server(), {prompts[-1]})"),
        ]
    else:
        count = f'actual = {last}["usage"]["prompt_tokens_details"]["cached_tokens"]'
        yield [*lines, *earlier, count, *shared.compare_reused_tokens(case, len(outputs[-1]["prompt"]))]
