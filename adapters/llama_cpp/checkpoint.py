"""Runs the user's own GGUF in llama-server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.llama_cpp.server import COMMAND, LOG_FLAGS, post
from llm_conformance.adapters.protocol import Context, Load, operation, provides
from llm_conformance.adapters.shared.launcher import running_server

if TYPE_CHECKING:
    from llm_conformance.adapters.values import Continuation, TopIds
    from llm_conformance.fixtures.model import Model


@provides(roles.Checkpoint)
def checkpoint_of(model: Model, context: Context, gguf: bool = False) -> Load:
    if not (gguf or model.is_gguf_only):
        raise Unsupported("the model is not a GGUF, so it is run in its own runtime instead")
    return Load(start_server, {"program": context.program, "gguf": model.gguf}, theirs=True)


@contextlib.contextmanager
def start_server(program: Path, gguf: Path) -> Iterator[int]:
    """The file is read where it is, since it may be large, and may have further parts beside it."""
    command = ["-m", str(Path(gguf).absolute()), *COMMAND[2:], *LOG_FLAGS, "-c", "2048", "-np", "1"]
    with running_server(None, command, program, ready="/health") as server:
        yield server["port"]


@operation(roles.Checkpoint.scores, calls="POST /completion")
def scores(port: int, case: Continuation, top: int) -> TopIds:
    """The server gives no log probabilities for a prompt, so each token of the answer is one request."""
    steps = []
    for length in range(len(case["answer"])):
        prompt = case["prompt"] + case["answer"][:length]
        # It omits the probabilities of a token that is part of a character, so the bias picks another one.
        options = {"n_predict": 1, "temperature": 0, "n_probs": top, "logit_bias": [["a", 1000]]}
        reply = post(port, "/completion", {"prompt": prompt, **options})
        [step] = reply["completion_probabilities"]
        steps.append([[entry["id"], entry["logprob"]] for entry in step["top_logprobs"]])
    return steps
